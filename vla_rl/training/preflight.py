"""What `train` checks and measures first. The checks take one reset and one pass of the encoder, and no action."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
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
from vla_rl.policy.conventions import with_known
from vla_rl.policy.shares import probe_shares
from vla_rl.rollout.play import begin_history

Status = Literal["ok", "unknown", "warning", "fault"]


@dataclass(frozen=True)
class Finding:
    """`fix` says what to do about a fault or a warning, or how to find out what is unknown."""

    check: str
    status: Status
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.fix}".strip()


@dataclass(frozen=True)
class Diagnosis:
    """Everything that `doctor` found. Its files are in `dir`."""

    dir: Path
    findings: tuple[Finding, ...]

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(each for each in self.findings if each.status == "fault")

    @property
    def ok(self) -> bool:
        return not self.faults


def refusal(check: str, error: Exception) -> Finding:
    """The fault that an `InputError` or a `RunError` states: first its cause, then what to do."""
    cause, *advice = re.split(r"(?<=\.) (?=[A-Z`])", str(error), maxsplit=1)
    return Finding(check, "fault", cause, advice[0] if advice else "Change that setting.")


def unknown(checks: tuple[str, ...], why: str, how: str = "") -> list[Finding]:
    return [Finding(check, "unknown", why, how) for check in checks]


RETRAIN = "Or fine-tune it on this simulator's own demonstrations, with `vla-rl collect` and `vla-rl sft`."

_FAR = 6.0  # normalised units, in which the training data lies within about ±1 (bounds) or ±3 (deviations)
_FAINT = 0.1  # normalised units, over which a whole task's motion is spread at least
_MOVED = 0.05  # metres or radians
_MOST_FIELDS = 5  # whose orders are tried


def open_policy(model: Model) -> Policy | None:
    """The policy that `model` is, drives or stands on."""
    return next((module for module in model.modules() if isinstance(module, Policy)), None)


def check_weights(model: Model) -> Finding:
    """A buffer may be infinite, as a mask is."""
    weights = {name for name, _ in model.named_parameters()}
    tensors = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.numel()}
    bad = []
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            ends = torch.stack(torch.aminmax(tensor.detach()))
            bad += [name] * bool(ends.isnan().any() or (name in weights and ends.isinf().any()))
    if bad:
        text = f"{model.label} has numbers that are not finite in {', '.join(bad[:3])}{' and others' * (len(bad) > 3)}."
        return Finding("checkpoint", "fault", text, "Use a checkpoint from before its training diverged.")
    if not tensors:
        return Finding("checkpoint", "unknown", f"The weights of {model.label} are not in this process.")
    return Finding("checkpoint", "ok", f"{model.label} loads, and its {len(tensors)} tensors are finite.")


def check_state(policy: Policy, spec: EnvSpec, starts: Observation) -> tuple[Finding, Conventions | None]:
    """Whether first observations lie within the policy's statistics. If not, any conventions under which they do."""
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
    changed = [f"`state: [{', '.join(better.state)}]`"] * (better.state != own.state)
    changed += [f"`axis_angle: {better.axis_angle}`"] * (better.axis_angle != own.axis_angle)
    fix = f"They fit with {' and '.join(changed)} in its conventions."
    return Finding("state layout", "fault", text, fix), better


def check_spread(policy: Policy, spec: EnvSpec, seen: Observation) -> Finding | None:
    """A warning if statistics are so wide that the arm's motion in `seen` hardly changes what the policy reads."""
    own = policy.conventions
    vectors = own.state_vector(seen) if own.state else None
    if vectors is None or (normalised := policy.normalise_state(torch.from_numpy(vectors))) is None:
        return None
    fields = np.repeat(own.state, [3 if name == AXIS_ANGLE else spec.state[name] for name in own.state])
    for name in ("eef_pos", "joint_pos"):
        columns = np.flatnonzero(fields == name)
        moved, spread = (np.ptp(each[:, columns], axis=0).max(initial=0) for each in (vectors, normalised.numpy()))
        if moved > _MOVED and spread < _FAINT:
            text = f"They are too wide: {name} varies by {moved:.2g}, and by only {spread:.2g} once it is normalised."
            fix = f"Give the checkpoint the statistics of the data that it learnt from. {RETRAIN}"
            return Finding("state statistics", "warning", text, fix)
    return None


def _distances(policy: Policy, conventions: Conventions, starts: Observation) -> np.ndarray | None:
    """`[S]`: how far out each normalised coordinate lies in at least a quarter of the `starts`."""
    normalised = policy.normalise_state(torch.from_numpy(conventions.state_vector(starts)))
    return None if normalised is None else np.quantile(normalised.abs().nan_to_num(1e30).numpy(), 0.75, axis=0)


def _alternatives(own: Conventions) -> Iterator[Conventions]:
    orders = permutations(own.state) if len(own.state) <= _MOST_FIELDS else [own.state]
    for state in orders:
        for branch in (own.axis_angle, "keep_sign", "positive_x", "shortest"):
            yield replace(own, state=state, axis_angle=branch)


LIKE = 0.5  # the correlation from which two sets of actions count as the same behaviour

_RESTORE = f"Give the checkpoint the action statistics of data in the simulator's units. {RETRAIN}"
_TOO_SMALL, _TOO_LARGE = 0.08, 2.0  # as shares of half the range
_USUAL_METRES, _USUAL_RADIANS = 0.05, 0.1  # in a unit of a tool's action, and of a joint's
_NEAR = 0.45  # an action's distance from the tool's position, over that position's length
_SCALE = 2.5  # a careful and a hasty demonstrator differ by less
_MOVING = 0.05  # the least deviation of a demonstrated coordinate that is compared


def motion(action: ActionSpec) -> list[int]:
    """The coordinates that are compared. Demonstrators differ too much in how they turn a tool."""
    return action.indices("position", "joints") or action.indices("other", "rotation") or action.indices("gripper")


def has_gripper(spec: EnvSpec) -> bool:
    """One that `parts` names, or that the state confirms."""
    return bool(spec.action.grippers and (spec.action.parts or {"finger_pos", "gripper_pos"} & spec.state.keys()))


def closing(actions: np.ndarray, action: ActionSpec, gripper: int | None = None) -> np.ndarray:
    """The commands `[N]` of the gripper at that coordinate, or of the first, from -1 (open) to 1 (closed)."""
    gripper = min(action.grippers) if gripper is None else gripper
    opens, closes = action.grippers[gripper]
    return 2 * (actions[:, gripper] - opens) / (closes - opens) - 1


def gripper_meaning(action: ActionSpec, gripper: int | None = None) -> str:
    opens, closes = action.grippers[min(action.grippers) if gripper is None else gripper]
    return f"In the simulator, {opens:g} opens and {closes:g} closes."


def correlations(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of each column, and 0 for one that is constant."""
    one, other = one - one.mean(0), other - other.mean(0)
    return (one * other).mean(0) / np.maximum(one.std(0) * other.std(0), 1e-12)


def check_range(spec: EnvSpec, actions: np.ndarray, positions: np.ndarray | None) -> Finding | None:
    """Faults so gross that they show without a demonstrator. The tool was at `positions` `[N, 3]`."""
    if not np.isfinite(actions).all():
        return Finding("action scale", "fault", "The policy gives actions that are not finite.", _RESTORE)
    action, moving = spec.action, motion(spec.action)
    moves, mode = actions[:, moving], action.coordinates[moving[0]].mode
    low, high = (end[moving] for end in action.limits)
    if action.absolute or not np.isfinite([low, high]).all():
        return None
    if positions is not None and moves.shape == positions.shape and moving == action.indices("position"):
        size = np.linalg.norm(positions, axis=1)
        if np.median(np.linalg.norm(moves - positions, axis=1) / np.maximum(size, 1e-9)) < _NEAR:
            text = (
                f"The policy gives positions, such as {_numbers(moves[0])} for a tool at {_numbers(positions[0])}. "
                f"The simulator takes {mode} actions."
            )
            fix = f"Use a checkpoint that was trained on {mode} actions. {RETRAIN}"
            return Finding("action mode", "fault", text, fix)
    largest, takes = np.abs(moves).max(axis=1), f"where the simulator takes {low.min():g} to {high.max():g}"
    if (np.abs(moves) < _TOO_SMALL * _usual_sizes(action)).all():
        text = f"No motion exceeds {largest.max():.2g}, {takes}{_unit(action)}."
        return Finding("action scale", "fault", text, _RESTORE)
    if np.median((np.abs(moves) / action.scale[1][moving]).max(axis=1)) > _TOO_LARGE:
        text = f"A usual motion is {np.median(largest):.3g}, {takes}{_unit(action)}."
        return Finding("action scale", "fault", text, _RESTORE)
    return None


def check_allowed_range(policy: Policy, spec: EnvSpec, first: Observation) -> Finding | None:
    """`check_range` of what the head's -1 and 1 mean at one observation, and so of the action statistics."""
    with torch.no_grad():
        context = policy.condition(policy.encode(first))
        ones = torch.ones(1, policy.horizon, policy.width, device=policy.device)
        ends = torch.cat([policy.to_env(sign * ones, context)[:, policy.lead] for sign in (-1, 1)])
    return check_range(spec, ends.cpu().numpy(), first.take([0, 0]).state.get("eef_pos"))


def compare_motion(spec: EnvSpec, given: np.ndarray, shown: np.ndarray, source: str) -> list[Finding]:
    """The policy's actions `given` `[N, D]` are known to follow those `shown`, but for signs and scale."""
    part = motion(spec.action)
    names = [spec.action.names[index].removeprefix("position.") for index in part]
    given, shown = given[:, part], shown[:, part]
    likeness = correlations(given, shown)
    used = np.flatnonzero((np.abs(likeness) > LIKE) & (shown.std(0) > _MOVING * _usual_sizes(spec.action)))
    if not len(used):
        why = f"The actions of {source} vary too little along any axis that the policy follows."
        return unknown(("action axes", "action scale"), why)
    if reversed_ := [names[n] for n in used if likeness[n] < 0]:
        text = (
            f"The policy moves against {source} along {' and '.join(reversed_)}, whichever way its frames are turned."
        )
        fix = f"It learnt in another frame of reference: use a checkpoint for this one. {RETRAIN}"
        return [Finding("action axes", "fault", text, fix)]
    findings = [Finding("action axes", "ok", f"It moves with {source} along {', '.join(names[n] for n in used)}.")]
    given, shown = given[:, used], shown[:, used]
    ratios, offsets = given.std(0) / shown.std(0), given.mean(0) - shown.mean(0)
    text = f"Its motions are {_numbers(ratios)} times those of {source}, offset by {_numbers(offsets)}."
    if np.abs(np.log(ratios)).max() > np.log(_SCALE):
        return [*findings, Finding("action scale", "fault", text, _RESTORE)]
    if np.abs(offsets).max() > shown.std(0).max():
        return [*findings, Finding("action offset", "fault", text, _RESTORE)]
    return [*findings, Finding("action scale", "ok", text)]


def compare_gripper(action: ActionSpec, given: np.ndarray, shown: np.ndarray, source: str) -> Finding:
    """The gravest finding of all the grippers."""
    findings = [_compare_one_gripper(action, gripper, given, shown, source) for gripper in action.grippers]
    return min(findings, key=lambda finding: ("fault", "warning", "unknown", "ok").index(finding.status))


def _compare_one_gripper(
    action: ActionSpec, gripper: int, given: np.ndarray, shown: np.ndarray, source: str
) -> Finding:
    name = action.names[gripper]
    ours, theirs = closing(given, action, gripper), closing(shown, action, gripper) > 0
    sides = {"opens": ~theirs, "closes": theirs}
    sides = {verb: rows for verb, rows in sides.items() if rows.sum() >= 5}
    usual = {verb: float(np.median(ours[rows])) * (1 if verb == "closes" else -1) for verb, rows in sides.items()}
    listed = " and ".join(f"{np.median(given[rows, gripper]):.2f} where it {verb}" for verb, rows in sides.items())
    text = f"Beside {source}, the policy commands {listed}. {gripper_meaning(action, gripper)}"
    if not usual:
        return Finding("gripper", "unknown", f"There are too few actions of {source}.")
    if min(usual.values()) > 0.3:
        return Finding("gripper", "ok", text)
    if np.mean(list(usual.values())) < -0.3:
        if len(usual) == 1:  # reaching and pushing work with either hand
            how = "Only demonstrations that both open and close can tell: give data.path=."
            return Finding("gripper", "warning", f"The {name} may be inverted. {text}", how)
        return Finding("gripper", "fault", f"The {name} is inverted. {text}", _gripper_fix("Reverse", gripper))
    # A policy that is merely unsure gives either command, and never one steadily between them.
    between = [verb for verb, rows in sides.items() if np.quantile(np.abs(ours[rows]), 0.75) < 0.3]
    if between and max(usual.values()) > 0.6:
        return Finding("gripper", "fault", f"The {name} has another range. {text}", _gripper_fix("Rescale", gripper))
    return Finding("gripper", "unknown", f"The {name} follows in part only. {text}")


def check_first_grip(action: ActionSpec, first: np.ndarray) -> Finding | None:
    """The `first` actions of episodes whose fingers start open. Some policies do push with a closed hand."""
    if any(closing(first, action, gripper).min() < 0.5 for gripper in action.grippers):
        return None
    text = "The policy closes the open gripper at the start of every episode, as one with the opposite sign would."
    return Finding("gripper", "warning", text, "Only demonstrations can tell: give data.path=.")


def _usual_sizes(action: ActionSpec) -> np.ndarray:
    """Of the `motion` coordinates: half the range, or less where that is a long way, such as half a metre."""
    usual, sizes = {"position": _USUAL_METRES, "joints": _USUAL_RADIANS}, []
    for index in motion(action):
        part, half = action.coordinates[index], action.scale[1][index]
        sizes.append(min(half, usual[part.kind] / abs(part.unit)) if part.unit and part.kind in usual else half)
    return np.array(sizes)


def _gripper_fix(verb: str, gripper: int) -> str:
    return f"{verb} coordinate {gripper} in the checkpoint's action statistics. {RETRAIN}"


def _unit(action: ActionSpec) -> str:
    part = action.coordinates[motion(action)[0]]
    return f", and 1 is {part.unit:g} m" if part.kind == "position" else ""


def _numbers(values: np.ndarray) -> str:
    return f"[{', '.join(f'{value:.2f}' for value in values)}]"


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
