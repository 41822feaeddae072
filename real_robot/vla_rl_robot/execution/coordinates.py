"""Poses and joint angles behind one interface, so that execution is written once for both."""

import math
from abc import ABC, abstractmethod

import numpy as np

from vla_rl_robot.safety import ArmState, SafetyConfig, Space
from vla_rl_robot.safety.geometry import length, turn_between, turned, within

_HAND_M = 0.2  # from the wrist to the fingertips: what a radian of the tool's rotation counts for
_ARM_M = 0.5  # and a radian of a joint


class Coordinates(ABC):
    """A *point* `[7]` is what the arm is commanded. A *motion* leads from one point to another."""

    def __init__(self, safety: SafetyConfig) -> None:
        self._safety = safety

    @abstractmethod
    def measured(self, state: ArmState) -> np.ndarray: ...

    @abstractmethod
    def between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def moved(self, start: np.ndarray, motion: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def metres(self, motion: np.ndarray) -> float:
        """About how far it takes the fingertips."""

    @abstractmethod
    def limited(self, motion: np.ndarray, leads: float = 0.0, seconds: float = 0.0) -> np.ndarray:
        """`motion`, shortened to so many of the safety layer's leads plus so many seconds at its speed limit."""

    @abstractmethod
    def inside(self, point: np.ndarray, last: np.ndarray) -> np.ndarray:
        """The nearest point that is within the workspace, or no further out than `last`."""

    def distance(self, start: np.ndarray, end: np.ndarray) -> float:
        return self.metres(self.between(start, end))

    def near(self, point: np.ndarray, centre: np.ndarray, leads: float = 0.0, seconds: float = 0.0) -> np.ndarray:
        return self.moved(centre, self.limited(self.between(centre, point), leads, seconds))


class Poses(Coordinates):
    """A motion `[6]` is a translation and a rotation vector, on the base's axes."""

    def measured(self, state: ArmState) -> np.ndarray:
        return state.pose

    def between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.concatenate((end[:3] - start[:3], turn_between(start[3:], end[3:])))

    def moved(self, start: np.ndarray, motion: np.ndarray) -> np.ndarray:
        return np.concatenate((start[:3] + motion[:3], turned(start[3:], motion[3:])))

    def metres(self, motion: np.ndarray) -> float:
        return math.hypot(length(motion[:3]), _HAND_M * length(motion[3:]))

    def limited(self, motion: np.ndarray, leads: float = 0.0, seconds: float = 0.0) -> np.ndarray:
        safety, origin = self._safety, np.zeros(3)
        translation = within(motion[:3], origin, leads * safety.translation_lead + seconds * safety.translation_speed)
        rotation = within(motion[3:], origin, leads * safety.rotation_lead + seconds * safety.rotation_speed)
        return np.concatenate((translation, rotation))

    def inside(self, point: np.ndarray, last: np.ndarray) -> np.ndarray:
        safety, (low, high) = self._safety, self._safety.box
        position = np.clip(point[:3], np.minimum(low, last[:3]), np.maximum(high, last[:3]))
        reference = np.array(safety.reference) / math.hypot(*safety.reference)
        bound = max(safety.max_rotation, length(turn_between(reference, last[3:])))
        turn = within(turn_between(reference, point[3:]), np.zeros(3), bound)
        return np.concatenate((position, turned(reference, turn)))


class Joints(Coordinates):
    def measured(self, state: ArmState) -> np.ndarray:
        return state.joints

    def between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return end - start

    def moved(self, start: np.ndarray, motion: np.ndarray) -> np.ndarray:
        return start + motion

    def metres(self, motion: np.ndarray) -> float:
        return _ARM_M * float(np.abs(motion).max())

    def limited(self, motion: np.ndarray, leads: float = 0.0, seconds: float = 0.0) -> np.ndarray:
        most, largest = leads * self._safety.joint_lead + seconds * self._safety.joint_speed, np.abs(motion).max()
        return motion if largest <= most else motion * (most / largest)

    def inside(self, point: np.ndarray, last: np.ndarray) -> np.ndarray:
        low, high = self._safety.joint_range()
        return np.clip(point, np.minimum(low, last), np.maximum(high, last))


def coordinates_of(space: Space, safety: SafetyConfig) -> Coordinates:
    return Poses(safety) if space is Space.POSE else Joints(safety)
