"""From actions to the targets that the arm is to reach."""

from typing import NamedTuple

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.execution.contact import Contact
from vla_rl_robot.execution.coordinates import coordinates_of
from vla_rl_robot.safety import ArmState
from vla_rl_robot.safety.geometry import turn_between, turned
from vla_rl_robot.settings import FrankaSettings

_IDENTITY = np.array([0.0, 0.0, 0.0, 1.0])
_NOTHING_M = 1e-6
_CLEARLY = 0.5  # of the way from the middle of the gripper's range to its open end


class Share(NamedTuple):
    """How much of each delta the arm covered on which the policy learnt."""

    motion: float  # of the position, or of the joints
    rotation: float


WHOLE = Share(1.0, 1.0)


class Targets:
    """Of one episode, from the point `start`.

    By default deltas add up on the target, and not on the measured pose. An arm that lags then owes the rest of each
    delta instead of losing it, and one that hangs below its target does not sink further with each step.
    """

    def __init__(self, config: FrankaSettings, start: np.ndarray, contact: Contact, share: Share = WHOLE) -> None:
        self._config, self._action, self._contact = config, config.action, contact
        own = share if config.anchor == "command" else Share(1.0, share.rotation)
        self._share = np.repeat(own, 3) if config.action.space == "cartesian" else np.full(7, own.motion)
        self._space = coordinates_of(config.action.commanded, config.safety)
        self.target = start
        self.motion_m = 0.0  # how far the last action moved it
        self.clipped = False  # whether the workspace shortened it
        self._wanted_open = False

    def follow(self, action: np.ndarray, seen: BridgeStatus) -> np.ndarray:
        """The target after the policy's `action`, or its joint velocities."""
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
        """The target after a person's `action`."""
        return self._add(self._share * self._values(action), seen, waits=False)

    def stay(self) -> np.ndarray:
        """The target, or the joint velocities, with which the arm stays where it is."""
        self.motion_m, self.clipped = 0.0, False
        return np.zeros(7) if self._action.mode == "velocity" else self.target

    def stop_at(self, point: np.ndarray) -> None:
        """Forget the motion that the arm still owes."""
        self.target = point

    def by_person(self, motion: np.ndarray, closed: bool) -> np.ndarray:
        """The action for a person's `motion` `[6]`, in the policy's terms, and no more than the arm may move.

        So what is recorded is what was executed.
        """
        spec = self._action
        units = np.repeat([spec.metres_per_unit, spec.radians_per_unit], 3)
        possible = self._space.limited(motion * units, seconds=self._config.period_s) / units
        return np.append(np.clip(possible / self._share, -1, 1), self.gripper_value(closed)).astype(np.float32)

    def resting(self, seen: ArmState, closed: bool) -> np.ndarray:
        """The action that asks for no motion."""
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

    def gripper_wish(self, action: np.ndarray) -> bool | None:
        """Whether the policy closes. None for a first step that is only just open, which must not drop an object."""
        spec = self._action
        closing = (2 * action[-1] - spec.gripper_close - spec.gripper_open) / (spec.gripper_close - spec.gripper_open)
        again, self._wanted_open = self._wanted_open, bool(closing <= 0)
        if closing > 0:
            return True
        return False if again or closing <= -_CLEARLY else None

    def _values(self, action: np.ndarray) -> np.ndarray:
        """In metres and radians, without the gripper."""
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
            motion[:3] = self._contact.yielding(motion[:3], start[:3])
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
        self.clipped = self._space.distance(asked, target) > _NOTHING_M
        self.target, self.motion_m = target, self._space.distance(self.target, target)
        return target
