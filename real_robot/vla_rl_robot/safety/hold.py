"""The command that keeps the arm where it is."""

from __future__ import annotations

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length, turn_between, turned, within
from vla_rl_robot.safety.messages import ArmState, Space


class Hold:
    """Latches one measurement. Following every measurement would leave no restoring force, and the arm would sag."""

    def __init__(self, config: SafetyConfig, space: Space, state: ArmState) -> None:
        self._config, self._space = config, space
        self.command = state.pose if space is Space.POSE else state.joints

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
