"""What the bridge and the safety layer pass each other, and the checks that copy or refuse untrusted input."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

UNIT_TOLERANCE = 0.05  # of a quaternion's norm: room for rounding, but not for numbers that mean something else
PLAUSIBLE = 10.0  # no measured coordinate of a Franka comes near this many metres or radians


class Space(Enum):
    """What an action's seven numbers mean. The gripper is not among them."""

    POSE = "pose"  # x, y, z and a quaternion xyzw; so is the command
    JOINT_POSITION = "joint_position"
    JOINT_VELOCITY = "joint_velocity"  # the command is a joint position


class Mode(Enum):
    DISARMED = "disarmed"  # never armed yet
    RUNNING = "running"
    HOLDING = "holding"
    REFLEX = "reflex"
    RECOVERING = "recovering"


class Reason(Enum):
    """The cause of a hold."""

    STOP = "stop"
    REFLEX = "reflex"
    CLOCK = "clock"
    BAD_STATE = "bad_state"
    STALE_STATE = "stale_state"
    STALE_FRAME = "stale_frame"
    FORCE = "force"
    BAD_ACTION = "bad_action"
    SILENT_POLICY = "silent_policy"
    LEAD = "lead"
    JOINT_LIMIT = "joint_limit"
    TOOL_LIMIT = "tool_limit"
    STALL = "stall"
    GRIPPER = "gripper"
    UNAVAILABLE = "unavailable"
    WRONG_SETUP = "wrong_setup"

    @property
    def fails_episode(self) -> bool:
        """Whether the policy caused the hold, or a person stopped the policy. Other holds void the episode."""
        return self.value in ("stop", "reflex", "force", "stall", "lead", "joint_limit", "tool_limit")


class Fault(Exception):
    """Why the arm may not move, in words for the operator. The supervisor catches it and returns it in a `Decision`."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, eq=False)
class ArmState:
    """A measurement. `stamp` is on the clock that `tick` is given: that of its oldest part, if it has several."""

    stamp: float
    pose: np.ndarray  # [7]: the tool's x, y, z and quaternion xyzw, in the base frame
    joints: np.ndarray  # [7]
    force: np.ndarray | None = None  # [3]: the force of the surroundings on the tool, on the base's axes
    reflex: bool = False  # the arm has stopped itself and waits for error recovery
    torque: np.ndarray | None = None  # [3]: the external torque on the tool, about its origin


@dataclass(frozen=True)
class LimitCounts:
    """Counts the actions that have ended, and those that a limit was holding back when they did.

    The limits are "speed", "box", "rotation", "joint_range" and "lead".
    """

    actions: int = 0
    scaled: dict[str, int] = field(default_factory=dict)  # by limit: the command moved, but not as asked
    blocked: dict[str, int] = field(default_factory=dict)  # by limit: the command stood still

    def counting(self, limit: str | None, blocked: bool) -> LimitCounts:
        """Return the counts with one more action."""
        if limit is None:
            return LimitCounts(self.actions + 1, self.scaled, self.blocked)
        if blocked:
            return LimitCounts(self.actions + 1, self.scaled, {**self.blocked, limit: self.blocked.get(limit, 0) + 1})
        return LimitCounts(self.actions + 1, {**self.scaled, limit: self.scaled.get(limit, 0) + 1}, self.blocked)


@dataclass(frozen=True, eq=False)
class Decision:
    """What the bridge does on this tick."""

    mode: Mode
    command: np.ndarray | None  # [7]: publish it, unless it is None
    preview: np.ndarray | None  # the same, but given in a dry run too; for display only
    fault: Fault | None  # why the arm is held, or why arming was last refused
    clear_queue: bool  # drop every queued action, and any that is still being inferred
    recover: bool  # run the driver's error recovery, once

    @property
    def live(self) -> bool:
        """Whether the policy is in control of the real arm. Send gripper commands only then."""
        return self.mode is Mode.RUNNING and self.command is not None


def vector(value: object, size: int) -> np.ndarray | None:
    """Return a float64 copy of `value` if it is `size` finite real numbers, and otherwise None."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.shape != (size,) or array.dtype.kind not in "fiu":
        return None
    array = array.astype(np.float64)
    return array if all(map(math.isfinite, array.tolist())) else None


def unit_quaternion(value: object) -> np.ndarray | None:
    """Return `value` normalised if it is nearly a unit quaternion, and otherwise None."""
    quaternion = vector(value, 4)
    if quaternion is None:
        return None
    norm = math.hypot(*quaternion.tolist())
    return quaternion / norm if abs(norm - 1) <= UNIT_TOLERANCE else None


def checked_action(action: object, space: Space) -> np.ndarray:
    checked = _pose(action) if space is Space.POSE else vector(action, 7)
    if checked is None:
        expected = "a finite position and a unit quaternion" if space is Space.POSE else "seven finite numbers"
        raise Fault(Reason.BAD_ACTION, f"The action is {action!r:.200}, but it must be {expected}.")
    return checked


def checked_state(state: ArmState) -> ArmState:
    """Return a checked copy, or raise a Fault. A force or torque that is malformed counts as not reported."""
    pose, joints = _pose(state.pose), vector(state.joints, 7)
    if pose is None or joints is None or max(map(abs, pose.tolist() + joints.tolist())) > PLAUSIBLE:
        raise Fault(
            Reason.BAD_STATE,
            f"The arm reports the pose {state.pose!r:.200} and the joints {state.joints!r:.200}, but they must be "
            "a position in metres with a unit quaternion, and seven angles in radians.",
        )
    return ArmState(state.stamp, pose, joints, vector(state.force, 3), bool(state.reflex), vector(state.torque, 3))


def check_age(reason: Reason, what: str, stamp: float | None, now: float, timeout: float, key: str) -> None:
    """Raise a Fault for a stamp older than `timeout`, or as far in the future, where it would hide any silence."""
    if not isinstance(stamp, (int, float, np.integer, np.floating)):
        raise Fault(reason, f"{what} has not arrived, or has no time stamp.")
    if not abs(now - stamp) <= timeout:
        raise Fault(reason, f"{what} is {now - stamp:.3f} s old, but robot.safety.{key} is {timeout} s.")


def _pose(value: object) -> np.ndarray | None:
    pose = vector(value, 7)
    if pose is None or not abs((norm := math.hypot(*pose[3:].tolist())) - 1) <= UNIT_TOLERANCE:
        return None
    pose[3:] /= norm
    return pose
