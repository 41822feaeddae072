"""`vla-rl eval`: score a policy in simulation."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from vla_rl.algorithms.off_policy.loader import OffPolicyResultConfig, trained_sampler
from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.arguments import by_key
from vla_rl.config.groups import compose_groups
from vla_rl.config.sections import ResumableRunConfig, StandaloneEvalConfig
from vla_rl.config.settings import load_suites
from vla_rl.contracts import Env, Episode, InputError, SimConfig
from vla_rl.contracts.specs import joint_spec
from vla_rl.distributed.device import choose_device
from vla_rl.envs.config import WorldConfig
from vla_rl.envs.pool import WorkerPool
from vla_rl.evaluation.evaluate import MultiSuitePolicy, evaluator
from vla_rl.evaluation.overlap import checked_overlap, start_digests, worst_overlap
from vla_rl.evaluation.plans import SuitePlan, plan_suites
from vla_rl.policy import Agent, Model, PolicyConfig
from vla_rl.policy.trained_in import default_sim, describe_other_training, read_seen_starts
from vla_rl.reports.results import diverged_caveats
from vla_rl.reports.run import write_report
from vla_rl.rewards.config import JUDGES, RewardConfig
from vla_rl.rollout.play import Outcome
from vla_rl.runs.folder import Summary
from vla_rl.runs.hashes import hash_reward
from vla_rl.runs.job import Job, open_run
from vla_rl.runs.progress import Display
from vla_rl.runs.scoring import Conditions, Scoring
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy

_SHUFFLED = "Instructions were shuffled between episodes: this is a control, not the policy's score."
_NO_RETURNS = "reward=env had no effect: the simulator gave no rewards, so the episodes have no return."


@dataclass
class EvalSettings:
    sim: SimConfig
    policy: PolicyConfig
    sampler: SamplerConfig
    eval: StandaloneEvalConfig
    reward: RewardConfig
    run: ResumableRunConfig
    seed: int = 0
    device: str = "auto"

    @classmethod
    def default_sim(cls, policy_path: str) -> dict[str, Any] | None:
        return default_sim(policy_path)

    def unused_keys(self) -> dict[str, str]:
        return unused_reward_keys(self.reward)


@takes_keywords
def eval(*arguments: str) -> Summary:
    """Score a policy on one or more suites, write a report, and return the run's summary."""
    (settings, sims), job = open_run("eval", arguments, load)
    folder, wanted, display = job.folder, settings.eval, Display()
    device = choose_device(settings.device)
    if settings.reward.uses_env_rewards:
        sims = [sim.with_rewards() for sim in sims]
    suites = plan_suites(sims, wanted.split, wanted.episodes)
    specs = [suite.spec for suite in suites]
    joint = joint_spec(specs)
    for spec in specs:
        settings.reward.check(spec)

    with job, ExitStack() as running:
        scoring = Scoring(folder, "eval", suites, settings.seed, wanted.videos, wanted.shuffle_instructions)
        unfinished = [number for number, suite in enumerate(suites) if scoring.has_work(suite)]
        simulators = running.enter_context(closing(_Simulators(sims)))
        env = simulators.open(unfinished[0]) if unfinished else None  # a broken simulator fails before the weights load
        if isinstance(env, WorkerPool) and isinstance(settings.sim, WorldConfig) and not job.resumes:
            env.warm_up(suites[0].episodes)
        policy = MultiSuitePolicy(settings.policy, specs, device)
        deploy(policy.model, settings.sampler)  # only to refuse a sampler that does not suit the policy
        if not job.resumes:
            refuse_sampler_keys(arguments, policy.model)
        seen_starts = read_seen_starts(settings.policy)
        overlap_caveats = seen_starts.overlap((suite.spec, suite.episodes) for suite in suites)[1]
        conditions = Conditions.of("eval", policy.model, hash_reward(settings.reward), suites)
        job.check(conditions)
        if not unfinished and folder.report.exists() and (finished := job.finished()):
            return finished
        job.settle(settings.policy.resolved(joint, policy.model))
        caveats = [*policy.caveats, *overlap_caveats, *job.begin(conditions, device)]
        if wanted.shuffle_instructions:
            caveats.append(_SHUFFLED)
        if settings.reward.detects_success:
            caveats.append(JUDGES)
        where = f"{joint.simulator}/{joint.suite} ({device}) in {folder.path}"
        display.say(f"Evaluating {policy.model.label} on {where}", "bold")
        display.note(*dict.fromkeys([*caveats, *(caveat for spec in specs for caveat in spec.caveats)]))
        display.note(*describe_other_training(settings.policy.path, specs))
        if job.resumes:
            done = sum(len(scoring.outcomes(suite)) for suite in suites)
            planned = sum(len(suite.episodes) for suite in suites)
            display.say(f"Resuming after {done} of {planned} episodes.")

        overlaps = []
        for number, suite in enumerate(suites):
            if number in unfinished:
                judged = settings.reward.with_detector(simulators.open(number), device)
                _play(scoring, suite, judged, deploy(policy.of(suite.spec), settings.sampler), job, display)
            overlaps.append(checked_overlap(seen_starts, sims[number], suite, partial(simulators.digests, number)))
            if len(suites) > 1:
                display.say(f"{suite.title}: {scoring.score(suite)}")
        simulators.close()
        scoring.tidy()
        overlap, observed = worst_overlap(overlaps)
        rows = folder.rows(folder.episodes)
        late = [text for text in (*observed, *diverged_caveats(rows)) if text not in caveats]
        if settings.reward.uses_env_rewards and not any("return" in row for row in rows):
            late.append(_NO_RETURNS)
        display.note(*late)
        caveats += late
        summary = folder.summarise(
            suites, policy.model, job.wall_s(), weights=conditions.weights, overlap=overlap, caveats=caveats
        )
        write_report(folder)
    display.say(f"Success: {summary.eval}", "bold")
    display.say(f"Report: {folder.report}")
    return summary


def load(
    arguments: Sequence[str], stored: dict[str, Any] | None = None
) -> tuple[tuple[EvalSettings, list[SimConfig]], dict[str, Any]]:
    if stored is not None and "sampler" not in stored:
        stored = stored | {"sampler": compose_groups({})["sampler"]}
    settings, sims, values = load_suites(EvalSettings, arguments, stored)
    if isinstance(settings.policy, OffPolicyResultConfig) and settings.policy.path is not None:
        values["sampler"] = trained_sampler(settings.policy.path)
    elif settings.policy.why_no_sampler:
        values["sampler"] = None
    return (settings, sims), {name: value for name, value in values.items() if value is not None}


def unused_reward_keys(reward: RewardConfig) -> dict[str, str]:
    """Return the `reward` keys that only learning uses, each with the reason, for a command that only scores."""
    if not (reward.sparse or reward.uses_env_rewards or reward.detects_success):
        return {"reward": "only `train` uses a reward model"}
    return {"reward.success_pays_rest": "it changes only what `train` learns from"}


def refuse_sampler_keys(arguments: Sequence[str], model: Model) -> None:
    """Refuse `sampler` settings for an `Agent`, which needs no sampler."""
    for key in by_key(arguments):
        if isinstance(model, Agent) and key.partition(".")[0] == "sampler":
            raise InputError(f"{key} would have no effect, since {model.label} chooses its own actions. Leave it out.")


class _Simulators:
    """The suites' simulators, of which at most one is open: opening another closes it."""

    def __init__(self, sims: Sequence[SimConfig]) -> None:
        self._sims = sims
        self._open: dict[int, Env] = {}

    def open(self, number: int) -> Env:
        if number not in self._open:
            self.close()
            self._open[number] = self._sims[number].for_one_pass().open()
        return self._open[number]

    def digests(self, number: int, episodes: Sequence[Episode]) -> list[str]:
        return start_digests(self.open(number), episodes)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def _play(scoring: Scoring, suite: SuitePlan, env: Env, agent: Agent, job: Job, display: Display) -> None:
    with display.episodes(suite.title, len(suite.episodes), scoring.outcomes(suite)) as count:

        def note(outcome: Outcome) -> None:
            count(outcome)
            job.tick()

        scoring.play(suite, evaluator(env, agent), note)
