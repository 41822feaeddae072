"""From actions to the targets that the arm is to reach, within the workspace and allowing for contact."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.safety import ArmState, SafetyConfig, Space
from vla_rl_robot.safety.geometry import length, turn_between, turned, within
from vla_rl_robot.settings import FrankaSettings

_IDENTITY = np.array([0.0, 0.0, 0.0, 1.0])
_EPSILON_M = 1e-6
_CLEARLY_OPEN = 0.5  # of the way from the middle of the gripper's range to its open end

# Shares of `safety.max_force`: a force above the error of a Franka's estimate, and the most that actions build up.
_TOUCHING, _PRESSING = 0.3, 0.6
_CLEAR_M = 0.003  # from where it last touched, a tool that feels no force is in free space again

_HAND_M = 0.2  # metres that a radian of the tool's rotation counts as: from the wrist to the fingertips
_ARM_M = 0.5  # metres that a radian of a joint counts as


class DeltaShare(NamedTuple):
    """The share of each delta that the arm covered where the policy was trained."""

    motion: float  # of the position, or of the joints
    rotation: float


WHOLE = DeltaShare(1.0, 1.0)


class TargetPlanner:
    """Turns one episode's actions `[D]` into targets `[7]`, beginning at the pose or joint angles `start`.

    By default deltas add up on the target, and not on the measured pose. A lagging arm then completes each delta later
    instead of losing the rest, and one that hangs below its target does not sink further with each step.
    """

    def __init__(
        self, config: FrankaSettings, start: np.ndarray, contact: ContactEstimator, share: DeltaShare = WHOLE
    ) -> None:
        self._config, self._action, self._contact = config, config.action, contact
        own = share if config.anchor == "command" else DeltaShare(1.0, share.rotation)
        self._share = np.repeat(own, 3) if config.action.space == "cartesian" else np.full(7, own.motion)
        self._space = command_space(config.action.commanded, config.safety)
        self.target = start
        self.motion_m = 0.0  # how far the last action moved it
        self.clipped = False  # whether the workspace shortened it
        self._wanted_open = False

    def follow(self, action: np.ndarray, seen: BridgeStatus) -> np.ndarray:
        """Return the target after the policy's `action`, or its joint velocities. `seen` is the observed status."""
        spec, values = self._action, self._values(action)
        if spec.mode == "velocity":
            return values / self._config.slowdown
        if spec.mode == "absolute":
            target = values if spec.space == "joint" else np.concatenate((values[:3], turned(_IDENTITY, values[3:])))
            return self._adopt(target)
        values *= self._share
        if self._config.anchor != "command":
            moving = slice(3) if spec.space == "cartesian" else slice(7)  # rotations always add up
            assert seen.state is not None
            owed = self._space.between(self._space.measured(seen.state), self.target)[moving]
            values[moving] = np.where(values[moving] != 0, self._config.gain * values[moving] - owed, 0.0)
        return self._add(values, seen, self._config.paced)

    def steer(self, action: np.ndarray, seen: BridgeStatus) -> np.ndarray:
        """Return the target after a person's `action`."""
        return self._add(self._share * self._values(action), seen, waits=False)

    def stay(self) -> np.ndarray:
        """Return the target, or the joint velocities, with which the arm stays where it is."""
        self.motion_m, self.clipped = 0.0, False
        return np.zeros(7) if self._action.mode == "velocity" else self.target

    def stop_at(self, point: np.ndarray) -> None:
        """Move the target to `point`, dropping the motion that the arm has yet to make."""
        self.target = point

    def by_person(self, motion: np.ndarray, closed: bool) -> np.ndarray:
        """Return a person's `motion` `[6]` as a policy's action, within the speed limits.

        Limiting it here makes the recorded action the executed one.
        """
        spec = self._action
        units = np.repeat([spec.metres_per_unit, spec.radians_per_unit], 3)
        possible = self._space.limited(motion * units, seconds=self._config.period_s) / units
        return np.append(np.clip(possible / self._share, -1, 1), self.gripper_value(closed)).astype(np.float32)

    def resting(self, seen: ArmState, closed: bool) -> np.ndarray:
        """Return the action that asks for no motion."""
        spec = self._action
        if spec.mode != "absolute":
            arm = np.zeros(spec.spec.size - 1)
        elif spec.space == "joint":
            arm = seen.joints / spec.radians_per_unit
        else:
            turn = turn_between(_IDENTITY, seen.pose[3:])
            arm = np.concatenate((seen.pose[:3] / spec.metres_per_unit, turn / spec.radians_per_unit))
        return np.append(arm, self.gripper_value(closed)).astype(np.float32)

    def gripper_value(self, closed: bool) -> float:
        return self._action.gripper_close if closed else self._action.gripper_open

    def wants_closed(self, action: np.ndarray) -> bool | None:
        """Return whether `action` closes the gripper. None if it is the first to open it, and only just.

        One such action must not drop an object.
        """
        spec = self._action
        closing = (2 * action[-1] - spec.gripper_close - spec.gripper_open) / (spec.gripper_close - spec.gripper_open)
        again, self._wanted_open = self._wanted_open, bool(closing <= 0)
        if closing > 0:
            return True
        return False if again or closing <= -_CLEARLY_OPEN else None

    def _values(self, action: np.ndarray) -> np.ndarray:
        """Return the action in metres and radians, without the gripper."""
        spec, action = self._action, action.astype(np.float64)
        if spec.space == "joint":
            return spec.radians_per_unit * action[:7]
        return np.concatenate((spec.metres_per_unit * action[:3], spec.radians_per_unit * action[3:6]))

    def _add(self, motion: np.ndarray, seen: BridgeStatus, waits: bool) -> np.ndarray:
        config, space = self._config, self._space
        assert seen.state is not None and seen.command is not None
        start = self.target
        if config.action.space == "cartesian":
            self._contact.update(seen)
            motion[:3] = self._contact.limit_step(motion[:3], start[:3])
        if waits:
            start = space.near(start, space.measured(seen.state), leads=1.0)
            return self._adopt(space.moved(start, motion))
        if config.anchor != "command":
            return self._adopt(space.near(space.moved(start, motion), space.measured(seen.state), leads=5.0))
        # On a fixed clock, what the speed limit holds back is dropped, so that the arm stops when the actions do.
        start = space.near(start, seen.command, leads=0.5, seconds=config.period_s)
        return self._adopt(space.moved(start, space.limited(motion, seconds=config.period_s)))

    def _adopt(self, asked: np.ndarray) -> np.ndarray:
        target = self._space.inside(asked, self.target)
        self.clipped = self._space.distance(asked, target) > _EPSILON_M
        self.target, self.motion_m = target, self._space.distance(self.target, target)
        return target


class ContactEstimator:
    """Tracks whether the tool touches a surface, from the measured force. Positions and steps are `[3]`."""

    def __init__(self, safety: SafetyConfig) -> None:
        self._safety = safety
        self.outward: np.ndarray | None = None  # the direction in which the surface pushes; None in free space
        self.press = 0.0  # the force, as a share of the most that actions build up
        self.impacts = 0  # contacts that have begun
        self._first = self._last = self._tool = np.zeros(3)  # where the tool first and last touched, and where it is

    def update(self, status: BridgeStatus) -> None:
        assert status.state is not None
        self._tool = status.state.pose[:3]
        force = np.zeros(3) if status.state.force is None else np.array(status.state.force, float)
        if status.holds_object:  # its weight is no contact
            force[2] = max(force[2], 0.0)
        share = length(force) / self._safety.max_force
        self.press = share / _PRESSING if share > _TOUCHING else 0.0
        if self.press:
            if self.outward is None:
                self._first, self.impacts = self._tool, self.impacts + 1
            self.outward, self._last = force / length(force), self._tool
        elif length(self._tool - self._last) > _CLEAR_M:
            self.outward = None

    def depth(self, point: np.ndarray) -> float:
        """Return how far `point` lies inside the surface.

        The surface is taken to be no further out than where the contact began. A load or a pull does not end when the
        arm gives way, so the arm would otherwise follow it without end.
        """
        if self.outward is None:
            return 0.0
        return max(min(float((each - point) @ self.outward) for each in (self._tool, self._first)), 0.0)

    def limit_step(self, step: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return a `step` of `target`, changed so that the target does not wind up inside the surface.

        Steps into the surface build up force, but not to the limit. A step away from it starts on the surface.
        """
        if self.outward is None:
            return step
        away = float(step @ self.outward)
        if away > 0:
            return step + self.depth(target) * self.outward
        return step - away * self.outward if self.press > 1 else step


class CommandSpace(ABC):
    """Poses and joint angles behind one interface. A *point* `[7]` is a command; a *motion* leads between two."""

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
        """Return roughly how far `motion` takes the fingertips."""

    @abstractmethod
    def limited(self, motion: np.ndarray, leads: float = 0.0, seconds: float = 0.0) -> np.ndarray:
        """Shorten `motion` to `leads` times the safety layer's lead, plus `seconds` at its speed limit."""

    @abstractmethod
    def inside(self, point: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return the nearest point that is within the workspace, or no further out than `last`."""

    def distance(self, start: np.ndarray, end: np.ndarray) -> float:
        return self.metres(self.between(start, end))

    def near(self, point: np.ndarray, centre: np.ndarray, leads: float = 0.0, seconds: float = 0.0) -> np.ndarray:
        """Return `point`, moved towards `centre` until it is within the bound of `limited`."""
        return self.moved(centre, self.limited(self.between(centre, point), leads, seconds))


class PoseSpace(CommandSpace):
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


class JointSpace(CommandSpace):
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


def command_space(space: Space, safety: SafetyConfig) -> CommandSpace:
    return PoseSpace(safety) if space is Space.POSE else JointSpace(safety)
