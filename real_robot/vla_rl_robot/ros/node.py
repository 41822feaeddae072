"""The virtual Franka's end of the topics that ROS 1 and ROS 2 share."""

from __future__ import annotations

import itertools
import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vla_rl_robot.driver import Frame, Node, Twist
from vla_rl_robot.ros.bus import Bus
from vla_rl_robot.ros.fields import ROBOT_MODES, pose_of, xyz_fields
from vla_rl_robot.ros.images import image_fields, image_kind
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.safety import ArmState
from vla_rl_robot.safety.geometry import inverse, rotate
from vla_rl_robot.virtual_franka.controllers import CONTROLLERS, controller_name


class RosNode(Node):
    def __init__(self, config: RosSettings, bus: Bus, send: Callable[[str, Any], None]) -> None:
        self._bus, self._send, self._topics = bus, send, {role: each.source for role, each in config.sources().items()}
        self._law = CONTROLLERS[controller_name(config)]
        self._active, self._clock = {"hardware": True, "controller": True}, 0.0
        self._numbers = itertools.count(1)
        self._goals: dict[int, Callable[[str], None]] = {}  # what ends each, by its number
        self._finger_names = [f"{config.safety.arm}_finger_joint{number}" for number in (1, 2)]
        self._fingers = bus.publisher(config.fingers_topic, "sensor_msgs/JointState")
        self._cameras = {role: bus.publisher(topic, image_kind(topic)) for role, topic in self._topics.items()}
        self._words = bus.publisher(str(config.words_topic), "std_msgs/String", 100)
        self._twists = bus.publisher(str(config.steering_topic), "geometry_msgs/Twist")
        bus.subscribe(config.target_topic, "geometry_msgs/PoseStamped", lambda message: send("pose", pose_of(message)))

    @abstractmethod
    def _publish_state(self, state: ArmState) -> None: ...

    def publish(self, state: ArmState | None, width: float, frames: dict[str, Frame]) -> None:
        if state is not None:
            self._publish_state(state)
        self._fingers.send({**self._header(time.monotonic()), "name": self._finger_names, "position": [width / 2] * 2})
        for role, frame in frames.items():
            self._cameras[role].send({**self._header(frame.stamp), **image_fields(self._topics[role], frame)})

    def publish_lifecycle(self, hardware: bool, controller: bool, clock: float) -> None:
        self._active, self._clock = {"hardware": hardware, "controller": controller}, clock

    def publish_result(self, number: int, error: str) -> None:
        self._goals.pop(number)(error)

    def publish_word(self, word: str) -> None:
        self._words.send({"data": word})

    def publish_twist(self, twist: Twist) -> None:
        self._twists.send({**xyz_fields("linear", twist.motion[:3]), **xyz_fields("angular", twist.motion[3:])})

    def close(self) -> None:
        self._bus.close()

    def _serve_gripper(self, config: RosSettings, package: str) -> None:
        self._bus.serve_action(config.move_action, f"{package}/Move", partial(self._take_goal, False))
        self._bus.serve_action(config.grasp_action, f"{package}/Grasp", partial(self._take_goal, True))

    def _take_goal(self, close: bool, goal: Any, finish: Callable[[str], None]) -> None:
        number = next(self._numbers)
        self._goals[number] = finish
        self._send("goal", (number, close, goal.speed, goal.force if close else 0.0))

    def _serve_recovery(self, config: RosSettings) -> None:
        def recover(goal: Any, finish: Callable[[str], None]) -> None:
            self._send("recover", None)
            finish("")

        self._bus.serve_action(config.recovery_action, "franka_msgs/ErrorRecovery", recover)

    def _header(self, stamp: float) -> dict[str, Any]:
        return {"header.stamp": self._bus.stamp(time.monotonic() - stamp)}

    def _status(self, state: ArmState) -> dict[str, Any]:
        """The fields that FrankaState and FrankaRobotState share."""
        mode = ROBOT_MODES.index("reflex" if state.reflex else "move")
        return {**self._header(state.stamp), "robot_mode": mode, "time": float(self._clock)}


def exerted_wrench(state: ArmState, in_base: bool = False) -> np.ndarray:
    """`[2, 3]`: what the arm exerts, in the tool's frame or the base's, as libfranka gives it."""
    assert state.force is not None and state.torque is not None
    if in_base:
        return -np.array((state.force, state.torque + np.cross(state.pose[:3], state.force)))
    return -np.array([rotate(inverse(state.pose[3:]), each) for each in (state.force, state.torque)])
