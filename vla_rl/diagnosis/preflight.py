"""What `train` checks and measures first. The checks take one reset and one pass of the encoder, and no action."""

import torch

from vla_rl.contracts import Env, EnvSpec, InputError, Observation, SimConfig
from vla_rl.contracts.errors import EpisodeLost
from vla_rl.contracts.robot import Robot
from vla_rl.diagnosis.actions import check_allowed_range
from vla_rl.diagnosis.numbers import check_state, check_weights, open_policy
from vla_rl.policy.base import Model
from vla_rl.policy.known import with_known
from vla_rl.policy.shares import probe_shares
from vla_rl.rollout.history import begin_history

_ADVICE = "`vla-rl doctor` with the same settings checks more."


def preflight(model: Model, sim: SimConfig, env: Env) -> tuple[str, ...]:
    """Refuses what is certainly broken, and returns caveats about what one observation makes likely."""
    if (weights := check_weights(model)).status == "fault":
        raise InputError(str(weights))
    policy, spec = open_policy(model), env.spec
    if policy is None or not _may_reset(sim, env):
        return ()
    first: Observation = env.reset([0], [spec.episode(spec.tasks[0].index, "val", 0)]).on_host()
    with torch.random.fork_rng([policy.device] if policy.device.type == "cuda" else []):
        findings = (
            check_state(policy, spec, first)[0],
            check_allowed_range(policy, spec, begin_history(first, policy.history)),
        )
    return tuple(f"{each} {_ADVICE}" for each in findings if each and each.status == "fault")


def measured_spec(sim: SimConfig, env: Env) -> EnvSpec:
    """The spec to store with a policy. A simulator whose shares are not known plays a few episodes to show them."""
    spec = with_known(env.spec)
    if spec.share is not None or not _may_reset(sim, env):
        return spec
    try:
        return with_known(probe_shares(env))
    except EpisodeLost:
        return spec


def _may_reset(sim: SimConfig, env: Env) -> bool:
    """A reset would move a robot, and would change the later episodes of a simulator that cannot be seeded."""
    return not isinstance(env, Robot) and "seeding" not in sim.exemptions()
