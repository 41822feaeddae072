"""`vla-rl deploy`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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
from vla_rl.rollout.recording import journal_of
from vla_rl.runs.folder import Summary
from vla_rl.runs.hashes import hash_reward
from vla_rl.runs.job import open_run
from vla_rl.runs.progress import Display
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


def deploy(*arguments: str) -> Summary:
    """Run a policy on a robot, record its episodes and score them. Takes the command line's `key=value` arguments."""
    settings, job = open_run("deploy", arguments, load)
    folder, device, wanted, display = job.folder, choose_device(settings.device), settings.eval, Display()
    (suite,) = plan_suites([settings.robot], wanted.split, wanted.episodes)
    spec, planned = suite.spec, len(suite.episodes)
    settings.reward.check(spec)
    policy = settings.policy.load(spec, device)
    job.settle(settings.policy.resolved(spec, policy))
    conditions = Conditions.of("eval", policy, hash_reward(settings.reward), [suite])
    overlap, caveats = read_seen_starts(settings.policy).overlap([(spec, suite.episodes)])
    caveats += [JUDGES] * settings.reward.detects_success + [_RESUMED] * job.resumes

    def say(outcome: Outcome) -> None:
        finished = scoring.outcomes(suite)
        verdict, won = "success" if outcome.success else "failure", sum(each.success for each in finished)
        display.say(f"Episode {len(finished)}/{planned}: {verdict} after {outcome.steps} actions; {won} succeeded")
        job.tick()

    with job:
        scoring, begun = Scoring(folder, "eval", [suite], settings.seed, wanted.videos), False
        job.check(conditions)  # before anything connects to the arm
        if scoring.is_complete() and folder.report.exists() and (earlier := job.finished()):
            return earlier
        try:
            with settings.robot.open() as robot:
                agent = robot.pace(deployment.deploy(policy, settings.sampler))
                robot.record(journal_of(folder.recorded, spec).add)
                caveats, begun = caveats + job.begin(conditions, device), True
                display.say(f"Deploying {policy.label} on {spec.choice} ({device}) in {folder.path}", "bold")
                display.note(*policy.caveats, *spec.caveats, *caveats)
                scoring.play(suite, evaluator(settings.reward.with_detector(robot, device), agent), say)
        finally:  # the arm is held by now, and what was finished is reported however it ended
            if begun and (finished := scoring.outcomes(suite)):
                facts, played = robot.facts(), {each.episode.task for each in finished}
                short = [f"Only {len(finished)} of the {planned} planned episodes ran."] * (len(finished) < planned)
                display.note(*short, *facts["caveats"])
                facts |= {"overlap": overlap, "caveats": [*caveats, *short, *facts["caveats"]]}
                scored = SuitePlan(replace(spec, tasks=tuple(task for task in spec.tasks if task.index in played)))
                summary = folder.summarise([scored], policy, job.wall_s(), 0, conditions.weights, **facts)
                write_report(folder)
                display.say(f"Success: {summary.eval}", "bold")
                display.say(f"Report: {folder.report}")
    return summary


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[DeploySettings, dict[str, Any]]:
    settings = load_settings(DeploySettings, arguments, stored)
    return settings, to_values(settings)
