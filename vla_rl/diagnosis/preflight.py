"""The checks that `train` runs first. They take one reset and one pass of the encoder, and no action."""

import torch

from vla_rl.contracts import Env, InputError, Observation, SimConfig
from vla_rl.contracts.robot import Robot
from vla_rl.diagnosis.actions import check_allowed_range
from vla_rl.diagnosis.numbers import check_state, check_weights, open_policy
from vla_rl.policy.base import Model
from vla_rl.rollout.history import begin_history

_ADVICE = "`vla-rl doctor` with the same settings checks more."


def preflight(model: Model, sim: SimConfig, env: Env) -> tuple[str, ...]:
    """Refuses what is certainly broken, and returns caveats about what one observation makes likely."""
    if (weights := check_weights(model)).status == "fault":
        raise InputError(str(weights))
    policy, spec = open_policy(model), env.spec
    # A reset would move a robot, and would change the later episodes of a simulator that cannot be seeded.
    if policy is None or isinstance(env, Robot) or "seeding" in sim.exemptions():
        return ()
    first: Observation = env.reset([0], [spec.episode(spec.tasks[0].index, "val", 0)]).on_host()
    with torch.random.fork_rng([policy.device] if policy.device.type == "cuda" else []):
        findings = (
            check_state(policy, spec, first)[0],
            check_allowed_range(policy, spec, begin_history(first, policy.history)),
        )
    return tuple(f"{each} {_ADVICE}" for each in findings if each and each.status == "fault")
