"""`vla-rl deploy`: run a policy on a robot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vla_rl.commands.eval import unused_reward_keys
from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.sections import ResumableRunConfig, SplitEvalConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import RobotConfig
from vla_rl.distributed.device import choose_device
from vla_rl.evaluation.evaluate import evaluator
from vla_rl.evaluation.plans import SuitePlan, plan_suites
from vla_rl.policy import PolicyConfig
from vla_rl.policy.trained_in import read_seen_starts
from vla_rl.reports.run import write_report
from vla_rl.rewards.config import JUDGES, RewardConfig
from vla_rl.rollout.play import Outcome
from vla_rl.rollout.recording import Recorder
from vla_rl.runs.folder import Summary
from vla_rl.runs.hashes import hash_reward
from vla_rl.runs.job import open_run
from vla_rl.runs.progress import Display
from vla_rl.runs.recording import open_recording
from vla_rl.runs.scoring import Conditions, Scoring
from vla_rl.sampling import deployment
from vla_rl.sampling.base import SamplerConfig

_RESUMED = "The run was resumed. Its timing, holds and restarts are those of the last job only."


@dataclass
class DeploySettings:
    robot: RobotConfig
    policy: PolicyConfig
    sampler: SamplerConfig
    eval: SplitEvalConfig
    reward: RewardConfig
    run: ResumableRunConfig
    seed: int = 0
    device: str = "auto"

    def unused_keys(self) -> dict[str, str]:
        if self.reward.uses_env_rewards:
            return {"reward": "a robot gives no reward of its own"}
        return unused_reward_keys(self.reward)


@takes_keywords
def deploy(*arguments: str) -> Summary:
    """Run a policy on a robot, record and score its episodes, and return the run's summary."""
    settings, job = open_run("deploy", arguments, load)
    folder, display = job.folder, Display()
    device = choose_device(settings.device)
    (suite,) = plan_suites([settings.robot], settings.eval.split, settings.eval.episodes)
    spec, planned = suite.spec, len(suite.episodes)
    settings.reward.check(spec)
    policy = settings.policy.load(spec, device)
    job.settle(settings.policy.resolved(spec, policy))
    conditions = Conditions.of("eval", policy, hash_reward(settings.reward), [suite])
    overlap, caveats = read_seen_starts(settings.policy).overlap([(spec, suite.episodes)])
    if settings.reward.detects_success:
        caveats.append(JUDGES)
    if job.resumes:
        caveats.append(_RESUMED)

    def on_finish(outcome: Outcome) -> None:
        finished = scoring.outcomes(suite)
        verdict = "success" if outcome.success else "failure"
        won = sum(each.success for each in finished)
        display.say(f"Episode {len(finished)}/{planned}: {verdict} after {outcome.steps} actions; {won} succeeded")
        job.tick()

    with job:
        scoring, begun = Scoring(folder, "eval", [suite], settings.seed, settings.eval.videos), False
        job.check(conditions)  # before anything connects to the arm
        if scoring.is_complete() and folder.report.exists() and (earlier := job.finished()):
            return earlier
        try:
            with settings.robot.open() as robot:
                agent = robot.pace(deployment.deploy(policy, settings.sampler))
                env = settings.reward.with_detector(robot, device)
                if not robot.dry_run:
                    env = Recorder(env, open_recording(folder.recorded, spec).add, "policy", trusts_detector=True)
                caveats, begun = caveats + job.begin(conditions, device), True
                display.say(f"Deploying {policy.label} on {spec.choice} ({device}) in {folder.path}", "bold")
                display.note(*policy.caveats, *spec.caveats, *caveats)
                scoring.play(suite, evaluator(env, agent), on_finish)
        finally:  # the arm is held by now; report the finished episodes however the run ended
            if begun and (finished := scoring.outcomes(suite)):
                facts, played = robot.facts(), {each.episode.task for each in finished}
                late = list(facts.get("caveats", ()))
                if len(finished) < planned:
                    late.insert(0, f"Only {len(finished)} of the {planned} planned episodes ran.")
                display.note(*late)
                facts |= {"overlap": overlap, "caveats": [*caveats, *late]}
                scored = SuitePlan(replace(spec, tasks=tuple(task for task in spec.tasks if task.index in played)))
                summary = folder.summarise([scored], policy, job.wall_s(), 0, conditions.weights, **facts)
                write_report(folder)
                display.say(f"Success: {summary.eval}", "bold")
                display.say(f"Report: {folder.report}")
    return summary


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[DeploySettings, dict[str, Any]]:
    settings = load_settings(DeploySettings, arguments, stored)
    return settings, to_values(settings)
