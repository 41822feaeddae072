"""Untrusted input becomes a private float64 copy, or is refused."""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.messages import ArmState, Fault, Reason, Space

UNIT_TOLERANCE = 0.05  # of a quaternion's norm: room for rounding, but not for numbers that mean something else
PLAUSIBLE = 10.0  # no measured coordinate of a Franka comes near this many metres or radians


def vector(value: object, size: int) -> np.ndarray | None:
    """`value`, if it is `size` finite real numbers."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.shape != (size,) or array.dtype.kind not in "fiu":
        return None
    array = array.astype(np.float64)
    return array if all(map(math.isfinite, array.tolist())) else None


def unit_quaternion(value: object) -> np.ndarray | None:
    """`value` normalised, if it is nearly a unit quaternion."""
    quaternion = vector(value, 4)
    if quaternion is None:
        return None
    norm = math.hypot(*quaternion.tolist())
    return quaternion / norm if abs(norm - 1) <= UNIT_TOLERANCE else None


def _pose(value: object) -> np.ndarray | None:
    pose = vector(value, 7)
    if pose is None or not abs((norm := math.hypot(*pose[3:].tolist())) - 1) <= UNIT_TOLERANCE:
        return None
    pose[3:] /= norm
    return pose


def checked_action(action: object, space: Space) -> np.ndarray:
    checked = _pose(action) if space is Space.POSE else vector(action, 7)
    if checked is None:
        expected = "a finite position and a unit quaternion" if space is Space.POSE else "seven finite numbers"
        raise Fault(Reason.BAD_ACTION, f"The action is {action!r:.200}, but it must be {expected}.")
    return checked


def checked_state(state: ArmState) -> ArmState:
    """A force or torque that is not three finite numbers counts as not reported."""
    pose, joints = _pose(state.pose), vector(state.joints, 7)
    if pose is None or joints is None or max(map(abs, pose.tolist() + joints.tolist())) > PLAUSIBLE:
        raise Fault(
            Reason.BAD_STATE,
            f"The arm reports the pose {state.pose!r:.200} and the joints {state.joints!r:.200}, but they must be "
            "a position in metres with a unit quaternion, and seven angles in radians.",
        )
    return ArmState(state.stamp, pose, joints, vector(state.force, 3), bool(state.reflex), vector(state.torque, 3))


def check_age(reason: Reason, what: str, stamp: float | None, now: float, timeout: float, key: str) -> None:
    """A stamp from the future is refused too: it is from another clock, and would hide any silence."""
    if not isinstance(stamp, (int, float, np.integer, np.floating)):
        raise Fault(reason, f"{what} has not arrived, or has no time stamp.")
    if not abs(now - stamp) <= timeout:
        raise Fault(reason, f"{what} is {now - stamp:.3f} s old, but robot.safety.{key} is {timeout} s.")
