"""The arm's state, which CRISP and franka_ros2 publish in several topics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl_robot.ros.fields import find_arm, joints_of, pose_of, wrench_of
from vla_rl_robot.ros2.settings import Ros2Settings, installed
from vla_rl_robot.safety import ArmState
from vla_rl_robot.safety.geometry import rotate

if TYPE_CHECKING:
    from vla_rl_robot.ros2.bus import Ros2Bus

_SAMPLE_S = 0.01
_FROZEN_S = 0.05  # of messages in which the arm's own clock, which counts milliseconds, stands still


class StateTopics:
    """`captured` gives a message's stamp on the monotonic clock, and `halted` judges its robot_mode."""

    def __init__(
        self, config: Ros2Settings, bus: Ros2Bus, captured: Callable[[Any], float], halted: Callable[[str, Any], bool]
    ) -> None:
        self._config, self._captured, self._halted = config, captured, halted
        self.joint_names: list[str] | None = None if config.joint_names is None else list(config.joint_names)
        self.model: str | None = None  # as the joints' names tell, unless the user gave them
        self.frozen = False
        self._clock = math.nan  # the arm's own
        self._parts: dict[str, tuple[float, Any]] = {}  # stamp and value, by topic
        self._topics = [config.pose_topic, config.joints_topic]
        bus.subscribe(config.pose_topic, "geometry_msgs/PoseStamped", self._keeper(config.pose_topic, pose_of))
        bus.subscribe(config.joints_topic, "sensor_msgs/JointState", self._keeper(config.joints_topic, self._joints))
        if topic := config.wrench_topic:
            self._topics.append(topic)
            bus.subscribe(topic, "geometry_msgs/WrenchStamped", self._keeper(topic, wrench_of))
        if config.state_topic and installed("franka_msgs"):
            self._topics.append(config.state_topic)
            bus.sample(config.state_topic, "franka_msgs/FrankaRobotState", self._take_robot_state, _SAMPLE_S)
        elif config.state_topic and not config.virtual:
            bus.warn(config.state_topic, "not read without franka_msgs, so the arm's mode is unknown.")

    def silent(self) -> list[str]:
        """The topics on which nothing has ever come."""
        return [topic for topic in self._topics if topic not in self._parts]

    def latest(self) -> ArmState | None:
        if self.silent():
            return None
        config, parts = self._config, dict(self._parts)
        values: dict[str | None, Any] = {topic: value for topic, (_, value) in parts.items()}
        pose, reflex = values[config.pose_topic], self.frozen or values.get(config.state_topic, False)
        force, torque = self._on_tool(values[config.wrench_topic], pose) if config.wrench_topic else (None, None)
        oldest = min(stamp for stamp, _ in parts.values())
        return ArmState(oldest, pose, values[config.joints_topic], force, reflex, torque)

    def _on_tool(self, wrench: np.ndarray, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        force, torque = self._config.wrench_sign * wrench
        if self._config.wrench_in_base:
            return force, torque - np.cross(pose[:3], force)
        return rotate(pose[3:], force), rotate(pose[3:], torque)

    def _keeper(self, topic: str, read: Callable[[Any], Any]) -> Callable[[Any], None]:
        def keep(message: Any) -> None:
            if (value := read(message)) is not None:
                self._parts[topic] = self._captured(message), value

        return keep

    def _joints(self, message: Any) -> np.ndarray | None:
        if self.joint_names is None:
            if (found := find_arm(message.name)) is None:
                return None
            self.model, self.joint_names = found
        return joints_of(message, self.joint_names)

    def _take_robot_state(self, message: Any) -> None:
        """After an error, Humble's broadcasters repeat the last state with new stamps, and its mode is still "move"."""
        topic, stamp = str(self._config.state_topic), self._captured(message)
        if message.time != self._clock:
            self._clock, self.frozen = message.time, False
            self._parts[topic] = stamp, self._halted(topic, message)
        elif stamp - self._parts[topic][0] > _FROZEN_S:
            self.frozen = True
