"""The interface between the bridge and a driver, and the data that crosses it. Stamps are on `time.monotonic`."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import SupportsIndex

import numpy as np

from vla_rl_robot.safety import ArmState

OPEN_WIDTH = 0.08  # metres between the fingers of the Franka Hand

MOVES = ("forward", "back", "left", "right", "up", "down", "roll+", "roll-", "pitch+", "pitch-", "yaw+", "yaw-")
_CONTROL = ("takeover", "handback", "open", "close", "gripper")
WORDS = ("arm", "stop", "recover", "go", "success", "keep", "discard", *_CONTROL, *MOVES)
"""What an operator can say, by key, button or topic."""


@dataclass(frozen=True)
class Stiffness:
    """A Cartesian stiffness. Each part is one number, three for x, y and z, or None for the controller's own."""

    translation: float | tuple[float, float, float] | None = None  # N/m
    rotation: float | tuple[float, float, float] | None = None  # Nm/rad

    def diagonal(self, original: np.ndarray) -> np.ndarray:
        """Return the stiffness `[6]` of each axis, with the controller's `original` `[6]` in place of None."""
        values = np.array(original, float)
        if self.translation is not None:
            values[:3] = self.translation
        if self.rotation is not None:
            values[3:] = self.rotation
        return values


@dataclass(frozen=True, eq=False)
class Frame:
    """A camera's frame, undecoded. The policy's process decodes only the frames that it uses."""

    stamp: float
    data: bytes
    encoding: str  # a name of sensor_msgs, such as "bgr8", or "compressed" for JPEG and PNG
    height: int = 0
    width: int = 0
    step: int = 0  # bytes per row, padding included

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type[Frame], tuple[object, ...]]:
        """Send the bytes beside the pickle, so that they are not copied into it."""
        data = pickle.PickleBuffer(self.data) if int(protocol) >= 5 else self.data  # `copy` asks for 4
        return Frame, (self.stamp, data, self.encoding, self.height, self.width, self.step)


@dataclass(frozen=True, eq=False)
class Twist:
    """The motion that an operator asks for with a joystick."""

    stamp: float
    motion: np.ndarray  # [6]: translation and rotation on the base's axes, where 1 is the largest action


class GoalStatus(Enum):
    """The status of the latest goal that was sent to the hand."""

    UNKNOWN = "unknown"  # none was given, or this hand reports no results
    ACTIVE = "active"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class Driver(ABC):
    """A connection to the arm, the hand and the cameras. No method may block.

    The attributes hold the latest measurements, and any thread may replace them.
    """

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
        """Update the attributes before each tick, if no thread does so."""

    @abstractmethod
    def command(self, values: np.ndarray, holding: bool) -> None:
        """Send a pose or joint angles `[7]`. With `holding`, the arm is to stop there however it was moving."""

    @abstractmethod
    def grip(self, close: bool) -> None: ...

    def set_stiffness(self, stiffness: Stiffness) -> None:  # noqa: B027 - optional
        """Ask the controller for this stiffness. If it refuses, `unavailable` says so."""

    @abstractmethod
    def recover(self) -> None:
        """Start error recovery. `state.reflex` turns False once it has succeeded."""

    @abstractmethod
    def close(self) -> None: ...


class VirtualNode(ABC):
    """A ROS node that stands in for the real arm's, and connects a driver's topics to the virtual Franka.

    It is made with a `send(kind, value)` for what it receives, which the arm obeys in order:

    - "pose" or "joints", `[7]`: a target.
    - "goal", `(number, close, speed, force)`: a move or a grasp of the hand, which `publish_result` answers.
    - "grip", `close`: a command to CRISP's adapter for the hand, which may ignore it and never answers.
    - "stiffness", `(translation, rotation)`, for SERL followed by the two dampings. None keeps a value.
    - "recover", None: error recovery.
    - "hardware" or "controller", `active`: a transition of ros2_control's lifecycle.
    """

    def publish_lifecycle(self, hardware: bool, controller: bool, clock: float) -> None:  # noqa: B027 - optional
        """Note what is active, and the arm's own time in seconds. This is called before each `publish`."""

    def publish_result(self, number: int, error: str) -> None:  # noqa: B027 - optional
        """End the hand's goal with this `number`. `error` is empty for a success."""

    @abstractmethod
    def publish(self, state: ArmState | None, width: float, frames: dict[str, Frame]) -> None: ...

    @abstractmethod
    def publish_word(self, word: str) -> None: ...

    @abstractmethod
    def publish_twist(self, twist: Twist) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
