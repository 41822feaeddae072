"""What a bridge and the safety layer tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

import numpy as np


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
    def earned(self) -> bool:
        """Whether the policy brought it about, or a person stopped the policy. That fails an episode."""
        return self.value in ("stop", "reflex", "force", "stall", "lead", "joint_limit", "tool_limit")


class Fault(Exception):
    """Why the arm may not move; its text is for the operator. The supervisor reports it and never lets it out."""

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
    """Actions that have ended, and those that a limit was holding back when they did.

    The limits are "speed", "box", "rotation", "joint_range" and "lead".
    """

    actions: int = 0
    scaled: dict[str, int] = field(default_factory=dict)  # by limit: the command moved, but not as asked
    blocked: dict[str, int] = field(default_factory=dict)  # by limit: the command stood still

    def counting(self, limit: str | None, blocked: bool) -> LimitCounts:
        """With one more action."""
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
