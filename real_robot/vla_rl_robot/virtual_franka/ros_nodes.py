"""ROS nodes that present the virtual Franka on a real arm's topics, actions and services.

They run under `robot.python`, which may be Python 3.8.
"""

from __future__ import annotations

import itertools
import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vla_rl_robot.driver import Frame, Stiffness, Twist, VirtualNode
from vla_rl_robot.libfranka import transform_from_pose
from vla_rl_robot.ros.bus import Bus
from vla_rl_robot.ros.messages import ROBOT_MODES, image_fields, image_kind, joints_of, pose_fields, pose_of, xyz_fields
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.ros1.driver import GAIN_PARTS, RECONFIGURE, doubles, doubles_of
from vla_rl_robot.ros1.settings import Ros1Settings
from vla_rl_robot.ros2.services import ACTIVE, DOUBLE, STIFFNESS
from vla_rl_robot.ros2.settings import BROADCASTER, Ros2Settings, installed
from vla_rl_robot.safety import ArmState
from vla_rl_robot.safety.geometry import inverse, rotate
from vla_rl_robot.virtual_franka.controllers import CONTROLLERS, controller_name

_MAX_DAMPING = (400.0, 30.0)  # SERL's
_IDENTITY = np.eye(4).ravel().tolist()

_HARDWARE = "FrankaHardwareInterface"
_UNCONFIGURED = 1  # of lifecycle_msgs/State
_TRANSITION_S = 2.0  # longer than any delay of the scene


class RosNode(VirtualNode):
    """What ROS 1 and ROS 2 share: targets, the hand, the cameras and the operator."""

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
        """Return the fields that FrankaState and FrankaRobotState share."""
        mode = ROBOT_MODES.index("reflex" if state.reflex else "move")
        return {**self._header(state.stamp), "robot_mode": mode, "time": float(self._clock)}


def exerted_wrench(state: ArmState, in_base: bool = False) -> np.ndarray:
    """Return the force and torque `[2, 3]` that the arm exerts, in the tool's or base's frame, as libfranka does."""
    assert state.force is not None and state.torque is not None
    if in_base:
        return -np.array((state.force, state.torque + np.cross(state.pose[:3], state.force)))
    return -np.array([rotate(inverse(state.pose[3:]), each) for each in (state.force, state.torque)])


class Ros1Node(RosNode):
    """Imitates franka_ros and its impedance controller."""

    def __init__(self, config: Ros1Settings, bus: Bus, send: Callable[[str, Any], None]) -> None:
        super().__init__(config, bus, send)
        self._name, law = config.controller_name, self._law
        names = [f"{part}_{gain}" for gain in ("stiffness", "damping") for part in GAIN_PARTS]
        self._gains = dict(zip(names, (*law.stiffness, *(law.damping or ()))))
        self._most = dict(zip(names, (*law.max_stiffness, *_MAX_DAMPING)))
        self._states = bus.publisher(config.state_topic, "franka_msgs/FrankaState")
        self._serve_gripper(config, "franka_gripper")
        self._serve_recovery(config)
        slash = "" if law.damping else "/"  # SERL's name has none
        bus.serve(f"{config.controller_path}{slash}{RECONFIGURE}", "dynamic_reconfigure/Reconfigure", self._reconfigure)
        if manager := config.controller_manager:
            bus.serve(f"{manager}/list_controllers", "controller_manager_msgs/ListControllers", self._list)
        bus.start()

    def _publish_state(self, state: ArmState) -> None:
        measured = {
            "O_T_EE": transform_from_pose(state.pose),
            "EE_T_K": _IDENTITY,
            "q": state.joints.tolist(),
            "K_F_ext_hat_K": exerted_wrench(state).ravel().tolist(),
            "O_F_ext_hat_K": exerted_wrench(state, in_base=True).ravel().tolist(),
        }
        self._states.send({**self._status(state), **measured})

    def _list(self, request: Any) -> dict[str, Any]:
        fields = {"name": self._name, "state": "running" if self._active["controller"] else "stopped"}
        return {"controller": [self._bus.message("controller_manager_msgs/ControllerState", fields)]}

    def _reconfigure(self, request: Any) -> dict[str, Any]:
        for name, value in doubles_of(request).items():
            if name in self._gains:
                self._gains[name] = min(max(value, 0.0), self._most[name])
        self._send("stiffness", tuple(self._gains.values()))
        return {"config.doubles": doubles(self._bus.message, self._gains)}


class Ros2Node(RosNode):
    """Imitates CRISP, franka_ros2 and ros2_control. The node has the controller's name."""

    def __init__(self, config: Ros2Settings, bus: Bus, send: Callable[[str, Any], None]) -> None:
        super().__init__(config, bus, send)
        self._config = config
        self._names = list(config.joint_names or (f"{config.safety.arm}_joint{number}" for number in range(1, 8)))
        self._interfaces = [f"{name}/effort" for name in self._names]
        self._stiffness = dict(zip(STIFFNESS, np.repeat(self._law.stiffness, 3).tolist()))
        self._poses = bus.publisher(config.pose_topic, "geometry_msgs/PoseStamped")
        self._joints = bus.publisher(config.joints_topic, "sensor_msgs/JointState")
        self._wrenches = self._states = None
        if config.wrench_topic:
            self._wrenches = bus.publisher(config.wrench_topic, "geometry_msgs/WrenchStamped")
        if installed("franka_msgs"):
            self._serve_recovery(config)
            if config.state_topic:
                self._states = bus.publisher(config.state_topic, "franka_msgs/FrankaRobotState")
        bus.subscribe(config.joint_target_topic, "sensor_msgs/JointState", self._take_joints)
        if topic := config.gripper_topic:
            bus.listen(topic, "std_msgs/Float64MultiArray", lambda each: send("grip", each.data[0] <= 0.5))
        else:
            self._serve_gripper(config, "franka_msgs")
        node = config.controller_path
        bus.serve(f"{node}/get_parameters", "rcl_interfaces/GetParameters", self._get_parameters)
        bus.serve(f"{node}/set_parameters_atomically", "rcl_interfaces/SetParametersAtomically", self._set_parameters)
        if config.managed:
            self._serve_manager()
        bus.start()

    def _publish_state(self, state: ArmState) -> None:
        header, config = self._header(state.stamp), self._config
        self._poses.send({**header, **pose_fields(state.pose)})
        self._joints.send({**header, "name": self._names, "position": state.joints.tolist()})
        if self._wrenches is not None:
            force, torque = -config.wrench_sign * exerted_wrench(state, config.wrench_in_base)
            self._wrenches.send({**header, **xyz_fields("wrench.force", force), **xyz_fields("wrench.torque", torque)})
        if self._states is not None:
            self._states.send(self._status(state))

    def _take_joints(self, message: Any) -> None:
        if (joints := joints_of(message, self._names)) is not None:
            self._send("joints", joints)

    def _get_parameters(self, request: Any) -> dict[str, Any]:
        known = {name: {"type": DOUBLE, "double_value": value} for name, value in self._stiffness.items()}
        values = [self._bus.message("rcl_interfaces/ParameterValue", known.get(name, {})) for name in request.names]
        return {"values": values}

    def _set_parameters(self, request: Any) -> dict[str, Any]:
        most = dict(zip(STIFFNESS, np.repeat(self._law.max_stiffness, 3)))
        asked = {each.name: each.value.double_value for each in request.parameters}
        for name, value in asked.items():
            if name not in most or not 0 <= value <= most[name]:
                return {"result.reason": f"{name} is {value:g}, but it must be a stiffness within its bounds."}
        self._stiffness.update(asked)
        x, y, z, roll, pitch, yaw = self._stiffness.values()
        self._send("stiffness", Stiffness((x, y, z), (roll, pitch, yaw)))
        return {"result.successful": True}

    def _serve_manager(self) -> None:
        for service, kind, answer in (
            ("list_controllers", "ListControllers", self._list_controllers),
            ("list_hardware_components", "ListHardwareComponents", self._list_hardware),
            ("switch_controller", "SwitchController", self._switch),
            ("set_hardware_component_state", "SetHardwareComponentState", self._set_hardware),
        ):
            self._bus.serve(f"{self._config.controller_manager}/{service}", f"controller_manager_msgs/{kind}", answer)

    def _list_controllers(self, request: Any) -> dict[str, Any]:
        active = self._active
        controller = {
            "name": self._config.controller_name,
            "type": "crisp_controllers/CartesianController",
            "state": "active" if active["controller"] else "inactive",
            "required_command_interfaces": self._interfaces,
        }
        broadcaster = {"name": BROADCASTER, "state": "active" if any(active.values()) else "inactive"}
        kind = "controller_manager_msgs/ControllerState"
        return {"controller": [self._bus.message(kind, each) for each in (controller, broadcaster)]}

    def _list_hardware(self, request: Any) -> dict[str, Any]:
        message, package = self._bus.message, "controller_manager_msgs"
        component = {
            "name": _HARDWARE,
            "state.id": ACTIVE if self._active["hardware"] else _UNCONFIGURED,
            "command_interfaces": [
                message(f"{package}/HardwareInterface", {"name": each}) for each in self._interfaces
            ],
        }
        return {"component": [message(f"{package}/HardwareComponentState", component)]}

    def _switch(self, request: Any) -> dict[str, Any]:
        name = self._config.controller_name
        if name not in (*request.activate_controllers, *request.deactivate_controllers):
            return {"ok": False}
        return {"ok": self._transition("controller", name in request.activate_controllers)}

    def _set_hardware(self, request: Any) -> dict[str, Any]:
        return {"ok": request.name == _HARDWARE and self._transition("hardware", request.target_state.id == ACTIVE)}

    def _transition(self, part: str, active: bool) -> bool:
        """Return whether a transition succeeded, once it has happened or failed, as the controller_manager does."""
        self._send(part, active)
        deadline = time.monotonic() + _TRANSITION_S
        while self._active[part] != active and time.monotonic() < deadline:
            time.sleep(0.005)
        return self._active[part] == active
