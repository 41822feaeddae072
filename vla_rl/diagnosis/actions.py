"""Comparing a policy's actions with a demonstrator's: the axes, their scale, and the grippers."""

import numpy as np

from vla_rl.contracts import ActionSpec, EnvSpec
from vla_rl.diagnosis.findings import unchecked
from vla_rl.training.preflight import (
    RESTORE_STATISTICS,
    RETRAIN,
    Finding,
    format_numbers,
    motion_coordinates,
    usual_sizes,
)

MIN_CORRELATION = 0.5  # from which two sets of actions count as the same behaviour

_SCALE = 2.5  # a larger ratio of motions is a fault; a careful and a hasty demonstrator differ by less
_MOVING = 0.05  # a demonstrated coordinate is compared if it varies by this share of a usual action


def compare_motion(spec: EnvSpec, predicted: np.ndarray, demonstrated: np.ndarray, source: str) -> list[Finding]:
    """Check the signs, scale and offset of `predicted` `[N, D]`, which is known to follow `demonstrated`."""
    columns = motion_coordinates(spec.action)
    names = [spec.action.names[index].removeprefix("position.") for index in columns]
    predicted, demonstrated = predicted[:, columns], demonstrated[:, columns]
    correlation = correlations(predicted, demonstrated)
    used = np.flatnonzero(
        (np.abs(correlation) > MIN_CORRELATION) & (demonstrated.std(0) > _MOVING * usual_sizes(spec.action))
    )
    if not len(used):
        why = f"The actions of {source} vary too little along any axis that the policy follows."
        return unchecked(("action axes", "action scale"), why)
    if reversed_ := [names[n] for n in used if correlation[n] < 0]:
        text = (
            f"The policy moves against {source} along {' and '.join(reversed_)}, whichever way its frames are turned."
        )
        fix = f"It learnt in another frame of reference: use a checkpoint for this one. {RETRAIN}"
        return [Finding("action axes", "fault", text, fix)]
    findings = [Finding("action axes", "ok", f"It moves with {source} along {', '.join(names[n] for n in used)}.")]
    predicted, demonstrated = predicted[:, used], demonstrated[:, used]
    ratios, offsets = predicted.std(0) / demonstrated.std(0), predicted.mean(0) - demonstrated.mean(0)
    text = f"Its motions are {format_numbers(ratios)} times those of {source}, offset by {format_numbers(offsets)}."
    if np.abs(np.log(ratios)).max() > np.log(_SCALE):
        return [*findings, Finding("action scale", "fault", text, RESTORE_STATISTICS)]
    if np.abs(offsets).max() > demonstrated.std(0).max():
        return [*findings, Finding("action offset", "fault", text, RESTORE_STATISTICS)]
    return [*findings, Finding("action scale", "ok", text)]


def compare_gripper(action: ActionSpec, predicted: np.ndarray, demonstrated: np.ndarray, source: str) -> Finding:
    """Check each gripper's sign and range in `predicted` `[N, D]`, and return the worst finding."""
    findings = [_compare_one_gripper(action, gripper, predicted, demonstrated, source) for gripper in action.grippers]
    return min(findings, key=lambda finding: ("fault", "warning", "unknown", "ok").index(finding.status))


def check_first_grip(action: ActionSpec, first: np.ndarray) -> Finding | None:
    """Warn if all `first` actions `[N, D]` close a hand that starts open. Some policies do push that way."""
    if any(closedness(first, action, gripper).min() < 0.5 for gripper in action.grippers):
        return None
    text = "The policy closes the open gripper at the start of every episode, as one with the opposite sign would."
    return Finding("gripper", "warning", text, "Only demonstrations can tell: give data.path=.")


def has_gripper(spec: EnvSpec) -> bool:
    """Return whether the action has a gripper that its `parts` name, or that the state confirms."""
    return bool(spec.action.grippers and (spec.action.parts or {"finger_pos", "gripper_pos"} & spec.state.keys()))


def closedness(actions: np.ndarray, action: ActionSpec, gripper: int | None = None) -> np.ndarray:
    """Return the commands `[N]` of the gripper at that coordinate, or of the first, from -1 (open) to 1 (closed)."""
    gripper = min(action.grippers) if gripper is None else gripper
    opens, closes = action.grippers[gripper]
    return 2 * (actions[:, gripper] - opens) / (closes - opens) - 1


def correlations(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the correlation `[D]` of each column of two arrays `[N, D]`. A constant column has 0."""
    one, other = one - one.mean(0), other - other.mean(0)
    return (one * other).mean(0) / np.maximum(one.std(0) * other.std(0), 1e-12)


def _gripper_meaning(action: ActionSpec, gripper: int | None = None) -> str:
    opens, closes = action.grippers[min(action.grippers) if gripper is None else gripper]
    return f"In the simulator, {opens:g} opens and {closes:g} closes."


def _compare_one_gripper(
    action: ActionSpec, gripper: int, predicted: np.ndarray, demonstrated: np.ndarray, source: str
) -> Finding:
    name = action.names[gripper]
    ours, theirs = closedness(predicted, action, gripper), closedness(demonstrated, action, gripper) > 0
    sides = {"opens": ~theirs, "closes": theirs}
    sides = {verb: rows for verb, rows in sides.items() if rows.sum() >= 5}
    usual = {verb: float(np.median(ours[rows])) * (1 if verb == "closes" else -1) for verb, rows in sides.items()}
    listed = " and ".join(f"{np.median(predicted[rows, gripper]):.2f} where it {verb}" for verb, rows in sides.items())
    text = f"Beside {source}, the policy commands {listed}. {_gripper_meaning(action, gripper)}"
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


def _gripper_fix(verb: str, gripper: int) -> str:
    return f"{verb} coordinate {gripper} in the checkpoint's action statistics. {RETRAIN}"
