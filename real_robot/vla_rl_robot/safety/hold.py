"""The command that keeps the arm where it is."""

from __future__ import annotations

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length, turn_between, turned, within
from vla_rl_robot.safety.messages import ArmState, Space

BRAKING_S = 0.15


class Hold:
    """Latches one measurement. Following every measurement would leave no restoring force, and the arm would sag."""

    def __init__(self, config: SafetyConfig, space: Space, state: ArmState) -> None:
        self._config, self._space = config, space
        self.command = state.pose if space is Space.POSE else state.joints
        self._end, self._left = state.pose[:3], 0.0

    def brake(self, last: np.ndarray) -> None:
        """For `BRAKING_S`, go with the tool: on each axis towards the `last` pose that was commanded, and never back.

        A tool that moves has already passed its measurement, and a target fixed there would swing it back and forth.
        One that trails it leaves only the controller's damping. It never leads the tool, so it cannot drive it on.
        """
        self._end, self._left = last[:3], BRAKING_S

    def follow(self, dt: float, state: ArmState) -> None:
        self._left = self._left - dt if dt >= 0 else 0.0
        if self._left > 0:
            position = self.command[:3]
            goal = np.clip(state.pose[:3], np.minimum(position, self._end), np.maximum(position, self._end))
            position = within(goal, position, self._config.translation_speed * dt)
            self.command = np.concatenate((position, self.command[3:]))

    def keep_near(self, state: ArmState) -> None:
        """Give way as far as the lead requires, so that an arm that was pushed far does not spring all the way back."""
        config = self._config
        if self._space is not Space.POSE:
            self.command = np.clip(self.command, state.joints - config.joint_lead, state.joints + config.joint_lead)
            return
        quaternion = self.command[3:]
        turn = turn_between(state.pose[3:], quaternion)
        if length(turn) > config.rotation_lead:
            quaternion = turned(state.pose[3:], turn * (config.rotation_lead / length(turn)))
        self.command = np.concatenate((within(self.command[:3], state.pose[:3], config.translation_lead), quaternion))
