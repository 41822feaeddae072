"""The impedance controller under ros_control: its state, and its stiffness through dynamic_reconfigure."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vla_rl_robot.ros.bus import Bus, ServiceError
from vla_rl_robot.ros.controller import ControllerMonitor
from vla_rl_robot.ros.stiffness import StiffnessClient
from vla_rl_robot.ros1.settings import Ros1Settings

PARTS = ("translational", "rotational")
RECONFIGURE = "dynamic_reconfigure_compliance_param_node/set_parameters"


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
    """SERL's damping is a parameter of its own. It is scaled with the stiffness's root, which keeps its ratio."""

    def __init__(self, config: Ros1Settings, bus: Bus) -> None:
        super().__init__()
        # SERL joins the controller's name and the server's with no slash.
        self._services = [f"{config.controller_path}{slash}{RECONFIGURE}" for slash in ("", "/")]
        self._calls = [bus.service_client(each, "dynamic_reconfigure/Reconfigure") for each in self._services]
        self._bus = bus
        self._initial: dict[str, float] = {}

    def _read(self) -> np.ndarray:
        self._initial = self._update({})
        names = [f"{part}_stiffness" for part in PARTS]
        if not set(names) <= set(self._initial):
            raise ServiceError(f"The controller has {', '.join(self._initial)}, but {' and '.join(names)} are needed.")
        return np.repeat([self._initial[name] for name in names], 3)

    def _write(self, diagonal: np.ndarray) -> None:
        stiffness = {f"{part}_stiffness": float(value) for part, value in zip(PARTS, diagonal[::3])}
        damping = {}
        for part, (name, value) in zip(PARTS, stiffness.items()):
            if f"{part}_damping" in self._initial and self._initial[name] > 0:
                damping[f"{part}_damping"] = self._initial[f"{part}_damping"] * math.sqrt(value / self._initial[name])
        taken = self._update({**stiffness, **damping})
        for name, value in stiffness.items():
            if not math.isclose(taken[name], value):  # dynamic_reconfigure clamps in silence
                raise ServiceError(f"The controller limits {name} to {taken[name]:g}, but {value:g} is asked for.")

    def _update(self, values: Mapping[str, float]) -> dict[str, float]:
        """Returns all of the controller's numbers."""
        for call in self._calls:
            try:
                return doubles_of(call({"config.doubles": doubles(self._bus.message, values)}))
            except ServiceError:
                continue
        raise ServiceError(f"Neither {' nor '.join(self._services)} answers. Check robot.controller.")


def doubles(message: Callable[[str, Mapping[str, Any]], Any], values: Mapping[str, float]) -> list[Any]:
    return [message("dynamic_reconfigure/DoubleParameter", {"name": name, "value": values[name]}) for name in values]


def doubles_of(message: Any) -> dict[str, float]:
    """From a request or a response of Reconfigure."""
    return {each.name: each.value for each in message.config.doubles}
