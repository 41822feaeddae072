"""Limits for Cartesian pose targets."""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.arms import Rates
from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length, separation, turn_between, turned, within
from vla_rl_robot.safety.messages import ArmState, Fault, Reason
from vla_rl_robot.safety.smoother import BLOCKED, REACH, Smoother

_NO_TURN = np.zeros(3)


def rotation_vector_rates(limits: Rates) -> Rates:
    """Rates (v, a, j) of a rotation vector r that keep the angular velocity w within `limits`.

    w = L r', where L is the mean of exp(s r) for s in [0, 1]. So |L| <= 1, |L'| <= v / 2 and |L''| <= a / 2 + v² / 3,
    and therefore |w| <= v, |w'| <= a + v² / 2 and |w''| <= j + 3 a v / 2 + v³ / 3.
    """
    speed = min(limits.speed, math.sqrt(limits.acceleration), limits.jerk ** (1 / 3))
    acceleration = min(limits.acceleration - speed**2 / 2, limits.jerk / (4.5 * speed))
    return Rates(speed, acceleration, limits.jerk - 1.5 * acceleration * speed - speed**3 / 3)


class PoseLimiter:
    """Starts at rest on the pose `start`.

    An orientation is handled as its rotation vector from the reference. The bound is then a ball, and neither
    the sign of a quaternion nor an Euler angle's wrap at ±π exists.
    """

    def __init__(self, config: SafetyConfig, start: np.ndarray) -> None:
        self._config = config
        self._low, self._high = (np.array(corner, float) for corner in config.box)
        self._reference = np.array(config.reference) / math.hypot(*config.reference)
        self._position = Smoother(start[:3], config.rates("translation"))
        turn = turn_between(self._reference, start[3:])
        self._turn = Smoother(turn, rotation_vector_rates(config.rates("rotation")))
        self.command = start
        self.strain = 0.0  # the largest share of a lead that is in use
        self._measured: ArmState | None = None
        self._step = self._position.guide, turn, 0.0  # the guides before the latest tick, and the time they had
        self.aim(start)

    def aim(self, target: np.ndarray) -> None:
        self._target, self._target_turn = target, turn_between(self._reference, target[3:])

    def destination(self) -> np.ndarray:
        """Where the command would come to rest if it began to brake now."""
        return np.concatenate((self._position.guide, turned(self._reference, self._turn.guide)))

    def advance(self, dt: float, state: ArmState, waiting: bool = False) -> None:
        """While it is `waiting` the guide stands still, and the command brakes."""
        moving_s = 0.0 if waiting else dt
        if state is not self._measured:
            self._measured, self._measured_turn = state, turn_between(self._reference, state.pose[3:])
        if moving_s > 0:
            self._step = self._position.guide, self._turn.guide, moving_s
        position = self._position.advance(self._next_position(moving_s, state.pose[:3]), dt)
        quaternion = turned(self._reference, self._turn.advance(self._next_turn(moving_s), dt))
        command = np.concatenate((position, quaternion if quaternion.dot(self._target[3:]) >= 0 else -quaternion))
        distance, angle = separation(command, state.pose).tolist()
        self.strain = max(distance / self._config.translation_lead, angle / self._config.rotation_lead)
        if self.strain > 1:
            raise Fault(
                Reason.LEAD,
                f"The tool is {distance:.3f} m and {angle:.3f} rad from its command, which is beyond "
                "robot.safety.translation_lead or rotation_lead. Check whether something has pushed it.",
            )
        self.command = command

    def binding(self) -> tuple[str | None, bool]:
        """The limit that keeps the guide from the target, if any does, and whether the guide stands still."""
        position, turn, (earlier_position, earlier_turn, dt) = self._position, self._turn, self._step
        used = max(
            length(position.guide - earlier_position) / position.speed, length(turn.guide - earlier_turn) / turn.speed
        )
        blocked = used < BLOCKED * dt
        if length(self._in_box(self._target[:3]) - self._target[:3]) > 1e-6:
            return "box", blocked
        if length(self._target_turn) > max(self._config.max_rotation, length(turn.guide)) + 1e-6:
            return "rotation", blocked
        if max(length(self._target[:3] - position.guide), length(self._target_turn - turn.guide)) < 1e-6:
            return None, False
        return "speed" if used > 0.999 * dt else "lead", blocked

    def _in_box(self, point: np.ndarray) -> np.ndarray:
        """The box takes in a guide that is outside it."""
        rows = zip(point.tolist(), self._position.guide.tolist(), self._low.tolist(), self._high.tolist())
        return np.array([min(max(value, min(low, guide)), max(high, guide)) for value, guide, low, high in rows])

    def _next_position(self, dt: float, measured: np.ndarray) -> np.ndarray:
        inside = self._in_box(self._target[:3])
        goal = within(inside, measured, REACH * self._config.translation_lead)
        if goal is not inside:  # the measurement may be outside the box, and may have drawn the goal out with it
            goal = self._in_box(goal)
        return within(goal, self._position.guide, self._position.speed * dt)

    def _next_turn(self, dt: float) -> np.ndarray:
        guide, measured = self._turn.guide, self._measured_turn
        bound = max(self._config.max_rotation, length(guide))
        if (angle := length(measured)) > math.pi / 2 and length(measured - guide) > math.pi:
            measured = measured * (1 - 2 * math.pi / angle)  # the same orientation, from the guide's side of π
        goal = within(within(self._target_turn, _NO_TURN, bound), measured, REACH * self._config.rotation_lead)
        return within(within(goal, _NO_TURN, bound), guide, self._turn.speed * dt)
