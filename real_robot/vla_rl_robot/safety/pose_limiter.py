"""Limits for Cartesian pose targets."""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.arms import Rates
from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length, separation, turn_between, turned, within
from vla_rl_robot.safety.messages import ArmState, Fault, Reason
from vla_rl_robot.safety.smoother import REACH, Smoother

JOINT_PLAY = 0.02  # radians by which a joint that is already near its stop may wander while the tool moves


def rotation_vector_rates(limits: Rates) -> Rates:
    """Rates (v, a, j) of a rotation vector r that keep the angular velocity w within `limits`.

    w = L r', where L is the mean of exp(s r) for s in [0, 1]. So |L| <= 1, |L'| <= v / 2 and |L''| <= a / 2 + v² / 3,
    and therefore |w| <= v, |w'| <= a + v² / 2 and |w''| <= j + 3 a v / 2 + v³ / 3.
    """
    speed = min(limits.speed, math.sqrt(limits.acceleration), limits.jerk ** (1 / 3))
    acceleration = min(limits.acceleration - speed**2 / 2, limits.jerk / (4.5 * speed))
    return Rates(speed, acceleration, limits.jerk - 1.5 * acceleration * speed - speed**3 / 3)


class PoseLimiter:
    """Starts at rest on the measured pose.

    An orientation is handled as its rotation vector from the reference. The bound is then a ball, and neither
    the sign of a quaternion nor an Euler angle's wrap at ±π exists.
    """

    def __init__(self, config: SafetyConfig, state: ArmState) -> None:
        self._config = config
        self._reference = np.array(config.reference) / math.hypot(*config.reference)
        self._position = Smoother(state.pose[:3], config.rates("translation"))
        turn = turn_between(self._reference, state.pose[3:])
        self._turn = Smoother(turn, rotation_vector_rates(config.rates("rotation")))
        self._joint_range = config.joint_range()
        self._joints_low, self._joints_high = state.joints - JOINT_PLAY, state.joints + JOINT_PLAY
        self.command = self.target = state.pose

    def advance(self, dt: float, state: ArmState) -> None:
        self._watch_joints(state.joints)
        position = self._position.advance(self._next_position(dt, state.pose[:3]), dt)
        quaternion = turned(self._reference, self._turn.advance(self._next_turn(dt, state.pose[3:]), dt))
        command = np.concatenate((position, quaternion if quaternion @ self.target[3:] >= 0 else -quaternion))
        distance, angle = separation(command, state.pose)
        if distance > self._config.translation_lead or angle > self._config.rotation_lead:
            raise Fault(
                Reason.LEAD,
                f"The tool is {distance:.3f} m and {angle:.3f} rad from its command, which is beyond "
                "robot.safety.translation_lead or rotation_lead. Check whether something has pushed it.",
            )
        self.command = command

    def _next_position(self, dt: float, measured: np.ndarray) -> np.ndarray:
        guide = self._position.guide
        low, high = np.minimum(self._config.box_low, guide), np.maximum(self._config.box_high, guide)
        goal = within(np.clip(self.target[:3], low, high), measured, REACH * self._config.translation_lead)
        # The measurement may be outside the box, and may have drawn the goal out with it.
        return within(np.clip(goal, low, high), guide, self._position.speed * dt)

    def _next_turn(self, dt: float, quaternion: np.ndarray) -> np.ndarray:
        guide, origin = self._turn.guide, np.zeros(3)
        bound = max(self._config.max_rotation, length(guide))
        measured = turn_between(self._reference, quaternion)
        if length(measured - guide) > math.pi and length(measured) > math.pi / 2:
            measured *= 1 - 2 * math.pi / length(measured)  # the same orientation, from the guide's side of π
        goal = within(turn_between(self._reference, self.target[3:]), origin, bound)
        goal = within(goal, measured, REACH * self._config.rotation_lead)
        return within(within(goal, origin, bound), guide, self._turn.speed * dt)

    def _watch_joints(self, joints: np.ndarray) -> None:
        """A joint outside its range may only come back, so that the arm can be led out after such a hold."""
        low, high = self._joint_range
        self._joints_low = np.minimum(low, np.maximum(self._joints_low, joints - JOINT_PLAY))
        self._joints_high = np.maximum(high, np.minimum(self._joints_high, joints + JOINT_PLAY))
        for index in np.flatnonzero((joints < self._joints_low) | (joints > self._joints_high)):
            raise Fault(
                Reason.JOINT_LIMIT,
                f"Joint {index + 1} is at {joints[index]:.3f} rad, but it must stay between {low[index]:.3f} and "
                f"{high[index]:.3f}. Arm again and move the tool back.",
            )
