"""`vla-rl eval`."""

import time
from dataclasses import dataclass

from vla_rl.config.sections import RunConfig, StandaloneEvalConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import SimConfig
from vla_rl.evaluation.evaluate import evaluate
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.evaluation.report import write_report
from vla_rl.policy import PolicyConfig
from vla_rl.runs.device import choose_device
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.progress import Display
from vla_rl.runs.summary import Summary
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.success.config import JUDGES, RewardConfig

_SHUFFLED = "Instructions were shuffled between episodes: this is a control, not the policy's score."


@dataclass
class EvalSettings:
    sim: SimConfig
    policy: PolicyConfig
    sampler: SamplerConfig
    eval: StandaloneEvalConfig
    reward: RewardConfig
    run: RunConfig
    seed: int = 0
    device: str = "auto"


def eval(*arguments: str) -> Summary:
    """Score a policy. Takes the command line's `key=value` arguments."""
    started = time.monotonic()
    settings = load_settings(EvalSettings, arguments)
    folder, device, wanted = (
        RunFolder.new(settings.run.dir, "eval"),
        choose_device(settings.device),
        settings.eval,
    )
    plan = evaluation_plan(settings.sim.spec(), wanted.split, wanted.episodes)
    settings.reward.check(settings.sim.spec())
    display = Display()
    with settings.sim.open() as env:
        spec, policy = env.spec, settings.policy.load(env.spec, device)
        agent = deploy(policy, settings.sampler)
        folder.create(to_values(settings), device)
        caveats = [_SHUFFLED] * wanted.shuffle_instructions + [JUDGES] * (settings.reward.path is not None)
        display.say(f"Evaluating {policy.label} on {spec.simulator}/{spec.suite} ({device}) in {folder.path}", "bold")
        display.note(*policy.caveats, *spec.caveats, *caveats)
        with display.episodes("Evaluating", len(plan)) as count:
            judge = settings.reward.wrap(env, device)
            outcomes = evaluate(judge, plan, agent, settings.seed, wanted.videos, wanted.shuffle_instructions, count)
    folder.add_episodes("eval", outcomes)
    summary = folder.summarise(spec, policy, time.monotonic() - started, caveats=caveats)
    write_report(folder)
    display.say(f"Success: {summary.eval}", "bold")
    display.say(f"Report: {folder.report}")
    return summary
