"""The checks that `train` runs before it starts, and that `doctor` builds on.

They cost one reset and one pass of the encoder, and change no random numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

import numpy as np
import torch

from vla_rl.contracts import (
    AXIS_ANGLE,
    ActionSpec,
    Conventions,
    Env,
    EnvSpec,
    EpisodeLost,
    InputError,
    Observation,
    Robot,
    SimConfig,
)
from vla_rl.policy import Model, Policy
from vla_rl.policy.conventions import with_known_values
from vla_rl.policy.shares import probe_shares
from vla_rl.rollout.play import begin_history

Status = Literal["ok", "unknown", "warning", "fault"]
RETRAIN = "Or fine-tune it on this simulator's own demonstrations, with `vla-rl collect` and `vla-rl sft`."
_FAR = 6.0  # normalised units, in which the training data lies within about ±1 (bounds) or ±3 (deviations)
_MOST_FIELDS = 5  # with more state fields, other orders are not tried
RESTORE_STATISTICS = f"Give the checkpoint the action statistics of data in the simulator's units. {RETRAIN}"
_TOO_SMALL, _TOO_LARGE = 0.08, 2.0  # as shares of half the range
_USUAL_METRES, _USUAL_RADIANS = 0.05, 0.1  # a usual action of a tool, and of a joint
_NEAR = 0.45  # an action this near the tool's position, relative to that position's norm, is a position
_ADVICE = "`vla-rl doctor` with the same settings checks more."


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. `fix` says what to do about a fault or warning, or how to settle an unknown."""

    check: str
    status: Status
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.fix}".strip()


def preflight(model: Model, sim: SimConfig, env: Env) -> tuple[str, ...]:
    """Refuse weights that are not finite. Return a caveat for each fault that one first observation suggests."""
    if (weights := check_weights(model)).status == "fault":
        raise InputError(str(weights))
    policy, spec = inner_policy(model), env.spec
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
    """Return the spec to store with a policy. If `EnvSpec.share` is not known, a few episodes measure it."""
    spec = with_known_values(env.spec)
    if spec.share is not None or not _may_reset(sim, env):
        return spec
    try:
        return with_known_values(probe_shares(env))
    except EpisodeLost:
        return spec


def inner_policy(model: Model) -> Policy | None:
    """Return the first `Policy` among `model` and its submodules. None: it is a black box."""
    return next((module for module in model.modules() if isinstance(module, Policy)), None)


def check_weights(model: Model) -> Finding:
    """Check that no tensor holds NaN, and no parameter infinity. A buffer may be infinite, as a mask is."""
    weights = {name for name, _ in model.named_parameters()}
    tensors = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.numel()}
    bad: list[str] = []
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            ends = torch.stack(torch.aminmax(tensor.detach()))
            if ends.isnan().any() or (name in weights and ends.isinf().any()):
                bad.append(name)
    if bad:
        others = " and others" if len(bad) > 3 else ""
        text = f"{model.label} has numbers that are not finite in {', '.join(bad[:3])}{others}."
        return Finding("checkpoint", "fault", text, "Use a checkpoint from before its training diverged.")
    if not tensors:
        return Finding("checkpoint", "unknown", f"The weights of {model.label} are not in this process.")
    return Finding("checkpoint", "ok", f"{model.label} loads, and its {len(tensors)} tensors are finite.")


def check_state(policy: Policy, spec: EnvSpec, starts: Observation) -> tuple[Finding, Conventions | None]:
    """Check that the first observations `starts` lie within the policy's state statistics.

    Returns:
        The finding and, if another order of fields or axis-angle branch would fit, the conventions that have it.
    """
    own = policy.conventions
    if not own.state or (far := _distances(policy, own, starts)) is None:
        return Finding("state statistics", "unknown", "The policy shows no statistics of a state."), None
    if far.max() <= _FAR:
        return Finding("state statistics", "ok", f"Live states normalise to at most ±{far.max():.1f}."), None
    names = [f"{name}[{n}]" for name in own.state for n in range(3 if name == AXIS_ANGLE else spec.state[name])]
    worst = [f"{names[n]} to {far[n]:.3g}" for n in np.argsort(-far)[:3] if not far[n] <= _FAR]
    text = f"The statistics normalise the live {', '.join(worst)}, where training data stays within about 3."
    fitting = [
        each for each in _alternatives(own) if (d := _distances(policy, each, starts)) is not None and d.max() <= _FAR
    ]
    if not fitting:
        fix = (
            f"Give the checkpoint the statistics of the data that it learnt from, if those are of this robot. {RETRAIN}"
        )
        return Finding("state statistics", "fault", text, fix), None
    better = fitting[0]
    changed = []
    if better.state != own.state:
        changed.append(f"`state: [{', '.join(better.state)}]`")
    if better.axis_angle != own.axis_angle:
        changed.append(f"`axis_angle: {better.axis_angle}`")
    fix = f"They fit with {' and '.join(changed)} in its conventions."
    return Finding("state layout", "fault", text, fix), better


def check_allowed_range(policy: Policy, spec: EnvSpec, first: Observation) -> Finding | None:
    """Check the action statistics, by `check_range` of what the head's -1 and 1 mean at one observation."""
    with torch.no_grad():
        context = policy.condition(policy.encode(first))
        ones = torch.ones(1, policy.horizon, policy.width, device=policy.device)
        ends = torch.cat([policy.to_env(sign * ones, context)[:, policy.lead] for sign in (-1, 1)])
    return check_range(spec, ends.cpu().numpy(), first.take([0, 0]).state.get("eef_pos"))


def check_range(spec: EnvSpec, actions: np.ndarray, positions: np.ndarray | None) -> Finding | None:
    """Find a fault of `actions` `[N, D]` that shows without demonstrations. `positions` `[N, 3]` are the tool's."""
    if not np.isfinite(actions).all():
        return Finding("action scale", "fault", "The policy gives actions that are not finite.", RESTORE_STATISTICS)
    action, moving = spec.action, motion_coordinates(spec.action)
    moves, mode = actions[:, moving], action.coordinates[moving[0]].mode
    low, high = (end[moving] for end in action.limits)
    if action.absolute or not np.isfinite([low, high]).all():
        return None
    if positions is not None and moves.shape == positions.shape and moving == action.indices("position"):
        size = np.linalg.norm(positions, axis=1)
        if np.median(np.linalg.norm(moves - positions, axis=1) / np.maximum(size, 1e-9)) < _NEAR:
            text = (
                f"The policy gives positions, such as {format_numbers(moves[0])} for a tool at "
                f"{format_numbers(positions[0])}. The simulator takes {mode} actions."
            )
            fix = f"Use a checkpoint that was trained on {mode} actions. {RETRAIN}"
            return Finding("action mode", "fault", text, fix)
    largest = np.abs(moves).max(axis=1)
    takes = f"where the simulator takes {low.min():g} to {high.max():g}"
    if (np.abs(moves) < _TOO_SMALL * usual_sizes(action)).all():
        text = f"No motion exceeds {largest.max():.2g}, {takes}{_unit(action)}."
        return Finding("action scale", "fault", text, RESTORE_STATISTICS)
    if np.median((np.abs(moves) / action.scale[1][moving]).max(axis=1)) > _TOO_LARGE:
        text = f"A usual motion is {np.median(largest):.3g}, {takes}{_unit(action)}."
        return Finding("action scale", "fault", text, RESTORE_STATISTICS)
    return None


def motion_coordinates(action: ActionSpec) -> list[int]:
    """Return the coordinates to judge. Rotations come last, since demonstrators differ too much in them."""
    return action.indices("position", "joints") or action.indices("other", "rotation") or action.indices("gripper")


def usual_sizes(action: ActionSpec) -> np.ndarray:
    """Return a usual action for each of `motion_coordinates`: half its range, but at most 5 cm or 0.1 rad."""
    usual, sizes = {"position": _USUAL_METRES, "joints": _USUAL_RADIANS}, []
    for index in motion_coordinates(action):
        part, half = action.coordinates[index], action.scale[1][index]
        sizes.append(min(half, usual[part.kind] / abs(part.unit)) if part.unit and part.kind in usual else half)
    return np.array(sizes)


def format_numbers(values: np.ndarray) -> str:
    return f"[{', '.join(f'{value:.2f}' for value in values)}]"


def _distances(policy: Policy, conventions: Conventions, starts: Observation) -> np.ndarray | None:
    """Return `[S]`: the size that each normalised coordinate reaches in at least a quarter of `starts`."""
    normalised = policy.normalise_state(torch.from_numpy(conventions.state_vector(starts)))
    return None if normalised is None else np.quantile(normalised.abs().nan_to_num(1e30).numpy(), 0.75, axis=0)


def _alternatives(own: Conventions) -> Iterator[Conventions]:
    """Yield `own` with every order of its state fields and every axis-angle branch."""
    orders = permutations(own.state) if len(own.state) <= _MOST_FIELDS else [own.state]
    for state in orders:
        for branch in (own.axis_angle, "keep_sign", "positive_x", "shortest"):
            yield replace(own, state=state, axis_angle=branch)


def _unit(action: ActionSpec) -> str:
    part = action.coordinates[motion_coordinates(action)[0]]
    return f", and 1 is {part.unit:g} m" if part.kind == "position" else ""


def _may_reset(sim: SimConfig, env: Env) -> bool:
    """A reset would move a robot, and would change the later episodes of a simulator that cannot be seeded."""
    return not isinstance(env, Robot) and "seeding" not in sim.exemptions()
