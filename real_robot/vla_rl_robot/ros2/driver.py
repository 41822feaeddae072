"""The driver for CRISP and franka_ros2."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl_robot.libfranka import wrong_arm
from vla_rl_robot.ros.driver import RosDriver
from vla_rl_robot.ros.hand import ActionHand, TopicHand
from vla_rl_robot.ros2.controller import Ros2Monitor, second_publisher
from vla_rl_robot.ros2.parameters import ParameterClient
from vla_rl_robot.ros2.settings import Ros2Settings, installed
from vla_rl_robot.ros2.state import StateTopics
from vla_rl_robot.safety import ArmState

if TYPE_CHECKING:
    from vla_rl_robot.ros2.bus import Ros2Bus

_OVERDUE_S = 0.07  # two periods of the slowest topic, at 30 Hz


class Ros2Driver(RosDriver):
    _config: Ros2Settings
    _bus: Ros2Bus
    _controller: Ros2Monitor | None

    def __init__(self, config: Ros2Settings, bus: Ros2Bus, say: Callable[[str], None]) -> None:
        super().__init__(config, bus, say)
        self._state = StateTopics(config, bus, self._captured, self._halted)
        self._overdue = False
        if not config.safety.dry_run:
            self._advertise()
        if config.managed:
            publish = partial(self._publish, holding=True)
            self._controller = Ros2Monitor(config, bus, self._state, self._recovery, publish)
        self._start()

    def recover(self) -> None:
        if self._controller is None:
            super().recover()
        elif not self._config.safety.dry_run:
            self._controller.recover()

    def _advertise(self) -> None:
        config, bus = self._config, self._bus
        kind = "geometry_msgs/PoseStamped" if config.takes_poses else "sensor_msgs/JointState"
        self._targets = bus.publisher(config.commanded_topic, kind)
        if config.gripper_topic:
            self._hand = TopicHand(config.gripper_topic, bus)
        else:
            self._hand = ActionHand(config, bus, "franka_msgs", self._report_goal)
        if installed("franka_msgs"):
            self._recovery = bus.action_client(config.recovery_action, "franka_msgs/ErrorRecovery")
        if config.compliance.given():
            self._stiffness = ParameterClient(config, bus)

    def _measured(self) -> ArmState | None:
        state = self._state.latest()
        if state is None:
            for topic in self._state.silent():
                self._warn_late(topic, "nothing has come, so the arm has no state.")
            return None
        if self._controller is None:
            return state
        overdue = time.monotonic() - state.stamp > _OVERDUE_S
        if overdue and not self._overdue:  # a reflex must be known as one before the state counts as stale
            self._controller.wake()
        self._overdue = overdue
        return replace(state, reflex=True) if self._controller.reflex else state

    def _controller_problem(self) -> str | None:
        config, model = self._config, self._state.model
        if model is not None and model != config.safety.arm:
            return wrong_arm(f"the names in {config.joints_topic}", model, config.safety.arm)
        return second_publisher(self._bus, config.commanded_topic) or super()._controller_problem()

    def _target_fields(self, values: np.ndarray) -> dict[str, Any]:
        if self._config.takes_poses:
            return super()._target_fields(values)
        return {"name": self._state.joint_names, "position": values.tolist()}
