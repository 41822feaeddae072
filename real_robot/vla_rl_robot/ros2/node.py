"""The virtual Franka as CRISP, franka_ros2 and ros2_control would present it. The node has the controller's name."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vla_rl_robot.compliance import Stiffness
from vla_rl_robot.ros.bus import Bus
from vla_rl_robot.ros.fields import joints_of, pose_fields, xyz_fields
from vla_rl_robot.ros.node import RosNode, exerted_wrench
from vla_rl_robot.ros2.manager import ACTIVE
from vla_rl_robot.ros2.parameters import DOUBLE, STIFFNESS
from vla_rl_robot.ros2.settings import BROADCASTER, Ros2Settings, installed
from vla_rl_robot.safety import ArmState

_HARDWARE = "FrankaHardwareInterface"
_UNCONFIGURED = 1  # of lifecycle_msgs/State
_TRANSITION_S = 2.0  # longer than any delay of the scene


class Ros2Node(RosNode):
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
        most = dict(zip(STIFFNESS, np.repeat(self._law.most_stiffness, 3)))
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
        """Like the controller_manager, it answers once the transition has happened or failed."""
        self._send(part, active)
        deadline = time.monotonic() + _TRANSITION_S
        while self._active[part] != active and time.monotonic() < deadline:
            time.sleep(0.005)
        return self._active[part] == active
