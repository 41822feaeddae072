"""The driver for franka_ros, and its clients of ros_control and dynamic_reconfigure."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import InputError
from vla_rl_robot.libfranka import described_arm, matrix_from_transform, pose_from_transform, wrench_on_tool, wrong_arm
from vla_rl_robot.ros.bus import Bus, ServiceError
from vla_rl_robot.ros.driver import ActionHand, RosDriver
from vla_rl_robot.ros.services import ControllerMonitor, StiffnessClient
from vla_rl_robot.ros1.settings import Ros1Settings
from vla_rl_robot.safety import ArmState

if TYPE_CHECKING:
    from vla_rl_robot.ros1.bus import Ros1Bus


_UNCHANGED = 1e-9  # metres, or of a quaternion's components. A motion's first command may differ by less than 1 µm.

GAIN_PARTS = ("translational", "rotational")
RECONFIGURE = "dynamic_reconfigure_compliance_param_node/set_parameters"


class Ros1Driver(RosDriver):
    _config: Ros1Settings

    def __init__(self, config: Ros1Settings, bus: Ros1Bus, say: Callable[[str], None]) -> None:
        _check_arm(config, bus)
        super().__init__(config, bus, say)
        self._latest: ArmState | None = None
        self._sent: np.ndarray | None = None  # the last target, unless it was a hold
        bus.subscribe(config.state_topic, "franka_msgs/FrankaState", self._take_state)
        if config.controller_manager:
            self._controller = Ros1Monitor(config, bus)
        if not config.safety.dry_run:
            self._targets = bus.publisher(config.target_topic, "geometry_msgs/PoseStamped")
            self._hand = ActionHand(config, bus, "franka_gripper", self._report_goal)
            self._recovery = bus.action_client(config.recovery_action, "franka_msgs/ErrorRecovery")
            if config.compliance.given():
                self._stiffness = ReconfigureClient(config, bus)
        self._start()

    def _measured(self) -> ArmState | None:
        return self._latest

    def _publish(self, values: np.ndarray, holding: bool) -> None:
        """Send an unchanged target once, since each message zeroes SERL's integrator. Repeat a hold to keep it zero."""
        if holding or self._restarted or self._sent is None or np.abs(values - self._sent).max() > _UNCHANGED:
            super()._publish(values, holding)
            self._sent = None if holding else values.copy()

    def _take_state(self, message: Any) -> None:
        stamp, halted = self._captured(message), self._halted(self._config.state_topic, message)
        force, torque = wrench_on_tool(
            matrix_from_transform(message.O_T_EE), matrix_from_transform(message.EE_T_K), message.K_F_ext_hat_K
        )
        self._latest = ArmState(stamp, pose_from_transform(message.O_T_EE), np.array(message.q), force, halted, torque)


class Ros1Monitor(ControllerMonitor):
    def __init__(self, config: Ros1Settings, bus: Bus) -> None:
        super().__init__(config)
        service = f"{config.controller_manager}/list_controllers"
        self._bus, self._list = bus, bus.service_client(service, "controller_manager_msgs/ListControllers")

    def _poll(self) -> str | None:
        config, response = self._config, self._list({})
        name, states = config.controller_name, {each.name: each.state for each in response.controller}
        self.active = states.get(name) == "running"
        if name not in states:
            return self._not_loaded(list(states))
        if not self.active:
            return (
                f"The controller '{name}' is {states[name]}. Start it: rosrun controller_manager "
                f"controller_manager start {name}"
            )
        node = response._connection_header["callerid"]  # controllers run in their manager's node
        if not config.safety.dry_run and node not in self._bus.subscribers(config.target_topic):
            return (
                f"The controller's node {node} is not connected to {config.target_topic} (robot.target_topic). "
                "Check that name, and that the node can reach this machine's ROS_IP."
            )
        return None


class ReconfigureClient(StiffnessClient):
    """Sets the stiffness. SERL's damping is scaled with its square root, which keeps the damping ratio."""

    def __init__(self, config: Ros1Settings, bus: Bus) -> None:
        super().__init__()
        # SERL joins the controller's name and the server's with no slash.
        self._services = [f"{config.controller_path}{slash}{RECONFIGURE}" for slash in ("", "/")]
        self._calls = [bus.service_client(each, "dynamic_reconfigure/Reconfigure") for each in self._services]
        self._bus = bus
        self._initial: dict[str, float] = {}

    def _read(self) -> np.ndarray:
        self._initial = self._update({})
        names = [f"{part}_stiffness" for part in GAIN_PARTS]
        if not set(names) <= set(self._initial):
            raise ServiceError(f"The controller has {', '.join(self._initial)}, but {' and '.join(names)} are needed.")
        return np.repeat([self._initial[name] for name in names], 3)

    def _write(self, diagonal: np.ndarray) -> None:
        stiffness = {f"{part}_stiffness": float(value) for part, value in zip(GAIN_PARTS, diagonal[::3])}
        damping = {}
        for part, (name, value) in zip(GAIN_PARTS, stiffness.items()):
            if f"{part}_damping" in self._initial and self._initial[name] > 0:
                damping[f"{part}_damping"] = self._initial[f"{part}_damping"] * math.sqrt(value / self._initial[name])
        taken = self._update({**stiffness, **damping})
        for name, value in stiffness.items():
            if not math.isclose(taken[name], value):  # dynamic_reconfigure clamps in silence
                raise ServiceError(f"The controller limits {name} to {taken[name]:g}, but {value:g} is asked for.")

    def _update(self, values: Mapping[str, float]) -> dict[str, float]:
        """Set `values`, and return all of the controller's numeric parameters."""
        for call in self._calls:
            try:
                return doubles_of(call({"config.doubles": doubles(self._bus.message, values)}))
            except ServiceError:
                continue
        raise ServiceError(f"Neither {' nor '.join(self._services)} answers. Check robot.controller.")


def doubles(message: Callable[[str, Mapping[str, Any]], Any], values: Mapping[str, float]) -> list[Any]:
    return [message("dynamic_reconfigure/DoubleParameter", {"name": name, "value": values[name]}) for name in values]


def doubles_of(message: Any) -> dict[str, float]:
    """Return the numbers in a request or a response of Reconfigure, by name."""
    return {each.name: each.value for each in message.config.doubles}


def _check_arm(config: Ros1Settings, bus: Ros1Bus) -> None:
    """Refuse an FR3 under a Panda's limits. Only warn of the reverse, as SERL's launch always describes a Panda."""
    source = config.description_parameter
    found, configured = described_arm(str(bus.parameter(source))), config.safety.arm
    if found == "fr3" != configured:
        raise InputError(wrong_arm(source, "fr3", configured))
    if found == "panda" != configured:
        bus.warn(source, f"it describes a Panda, but robot.safety.arm is '{configured}'. Check which arm this is.")
