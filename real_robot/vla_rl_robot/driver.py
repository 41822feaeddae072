"""What the bridge needs of a way to reach the arm. All stamps are on `time.monotonic`."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import SupportsIndex

import numpy as np

from vla_rl_robot.compliance import Stiffness
from vla_rl_robot.safety import ArmState

OPEN_WIDTH = 0.08  # metres between the fingers of the Franka Hand

MOVES = ("forward", "back", "left", "right", "up", "down", "roll+", "roll-", "pitch+", "pitch-", "yaw+", "yaw-")
_CONTROL = ("takeover", "handback", "open", "close", "gripper")
WORDS = ("arm", "stop", "recover", "go", "success", "keep", "discard", *_CONTROL, *MOVES)
"""What an operator can say, by key, button or topic."""


@dataclass(frozen=True, eq=False)
class Frame:
    """A picture as it came. It is decoded only if it is used, and not by the bridge."""

    stamp: float
    data: bytes
    encoding: str  # a name of sensor_msgs, such as "bgr8", or "compressed" for JPEG and PNG
    height: int = 0
    width: int = 0
    step: int = 0  # bytes per row, padding included

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type[Frame], tuple[object, ...]]:
        """Between processes, its bytes travel beside the pickle and are not copied into it."""
        data = pickle.PickleBuffer(self.data) if int(protocol) >= 5 else self.data  # `copy` asks for 4
        return Frame, (self.stamp, data, self.encoding, self.height, self.width, self.step)


@dataclass(frozen=True, eq=False)
class Twist:
    stamp: float
    motion: np.ndarray  # [6]: translation and rotation on the base's axes, where 1 is the largest action


class GoalStatus(Enum):
    """Of the latest goal that the hand was given."""

    UNKNOWN = "unknown"  # none was given, or this hand reports no results
    ACTIVE = "active"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class Driver(ABC):
    """No method may block. Any thread may replace the attributes, which hold the latest of each."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say  # takes one of WORDS, from any thread
        self.state: ArmState | None = None
        self.width: float | None = None  # metres between the fingers
        self.goal = GoalStatus.UNKNOWN  # a hand that reports results makes it ACTIVE within `grip`
        self.goal_error = ""  # the hand's own words for a failure
        self.unavailable: str | None = None  # why the arm may not move although its state is good, for the operator
        self.following = True  # False while no controller obeys the commands, so that a person may guide the arm
        self.frames: dict[str, Frame] = {}  # by role
        self.twist: Twist | None = None

    def refresh(self) -> None:  # noqa: B027 - optional
        """Called before each tick, for a driver that has no thread to receive with."""

    @abstractmethod
    def command(self, values: np.ndarray, holding: bool) -> None:
        """Send a pose or joint angles `[7]`. `holding`: the arm is to stop there, however it has been moving."""

    @abstractmethod
    def grip(self, close: bool) -> None: ...

    def set_stiffness(self, stiffness: Stiffness) -> None:  # noqa: B027 - optional
        """Ask the controller for this stiffness. If it refuses, `unavailable` says so."""

    @abstractmethod
    def recover(self) -> None:
        """Start error recovery. The arm's state tells when it is through."""

    @abstractmethod
    def close(self) -> None: ...


class Node(ABC):
    """The other end of a driver's topics, for the virtual Franka.

    It is made with a `send(kind, value)` for what it receives, which the arm obeys in order:

    - "pose" or "joints", `[7]`: a target.
    - "goal", `(number, close, speed, force)`: a move or a grasp of the hand, which `publish_result` answers.
    - "grip", `close`: a command to CRISP's adapter for the hand, which may ignore it and never answers.
    - "stiffness", `(translation, rotation)`, for SERL followed by the two dampings. None keeps a value.
    - "recover", None: error recovery.
    - "hardware" or "controller", `active`: a transition of ros2_control's lifecycle.
    """

    def publish_lifecycle(self, hardware: bool, controller: bool, clock: float) -> None:  # noqa: B027 - optional
        """Which are active, and the arm's own time in seconds. It comes before each `publish`."""

    def publish_result(self, number: int, error: str) -> None:  # noqa: B027 - optional
        """The end of a goal of the hand. `error` is empty for a success."""

    @abstractmethod
    def publish(self, state: ArmState | None, width: float, frames: dict[str, Frame]) -> None: ...

    @abstractmethod
    def publish_word(self, word: str) -> None: ...

    @abstractmethod
    def publish_twist(self, twist: Twist) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
