"""Clients of ros2_control's controller_manager, and of the parameters that hold CRISP's stiffness."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl_robot.ros.bus import Bus, ServiceError
from vla_rl_robot.ros.services import StiffnessClient
from vla_rl_robot.ros2.settings import Ros2Settings

ACTIVE = 3  # of lifecycle_msgs/State
_STRICT = 2
_SWITCH_S = 3  # without a limit, a switch may wait for ever
_SERVICES = {
    "list_controllers": "ListControllers",
    "list_hardware_components": "ListHardwareComponents",
    "switch_controller": "SwitchController",
    "set_hardware_component_state": "SetHardwareComponentState",
    "load_controller": "LoadController",
    "configure_controller": "ConfigureController",
}

STIFFNESS = tuple(f"task.k_{part}_{axis}" for part in ("pos", "rot") for axis in "xyz")
DOUBLE, _STRING = 3, 4  # of rcl_interfaces/ParameterType


class ControllerManager:
    """Uses only the fields that Humble and Jazzy share. Every call blocks."""

    def __init__(self, name: str, bus: Bus) -> None:
        self._name, self._bus = name, bus
        self._calls = {
            service: bus.service_client(f"{name}/{service}", f"controller_manager_msgs/{kind}")
            for service, kind in _SERVICES.items()
        }
        self._set_parameters = bus.service_client(f"{name}/set_parameters", "rcl_interfaces/SetParameters")

    def controllers(self) -> dict[str, Any]:
        """Return each ControllerState by name."""
        return {each.name: each for each in self._calls["list_controllers"]({}).controller}

    def hardware(self, interfaces: Sequence[str]) -> list[Any]:
        """Return the HardwareComponentState of each component with one of these command interfaces, or else of all."""
        components = list(self._calls["list_hardware_components"]({}).component)
        owners = [each for each in components if any(one.name in interfaces for one in each.command_interfaces)]
        return owners or components

    def switch(self, activate: Sequence[str] = (), deactivate: Sequence[str] = ()) -> None:
        if activate or deactivate:
            names = {"activate_controllers": list(activate), "deactivate_controllers": list(deactivate)}
            what = f"activate {', '.join(activate)}" if activate else f"deactivate {', '.join(deactivate)}"
            self._require("switch_controller", {**names, "strictness": _STRICT, "timeout.sec": _SWITCH_S}, what)

    def activate_hardware(self, name: str) -> None:
        fields = {"name": name, "target_state.id": ACTIVE, "target_state.label": "active"}
        self._require("set_hardware_component_state", fields, f"activate {name}")

    def spawn(self, name: str, plugin: str) -> None:
        """Load, configure and activate a controller that the launch file does not know."""
        self._set_parameters({"parameters": [parameter(self._bus, f"{name}.type", plugin)]})
        self._require("load_controller", {"name": name}, f"load {name}")
        self._require("configure_controller", {"name": name}, f"configure {name}")
        self.switch([name])

    def _require(self, service: str, fields: dict[str, Any], what: str) -> None:
        if not self._calls[service](fields).ok:
            raise ServiceError(f"{self._name} could not {what}. Its log says why.")


class ParameterClient(StiffnessClient):
    """Sets CRISP's stiffness. CRISP derives its damping from that, unless the user has set the damping."""

    def __init__(self, config: Ros2Settings, bus: Bus) -> None:
        super().__init__()
        self._bus, self._node = bus, config.controller_path
        self._get = bus.service_client(f"{self._node}/get_parameters", "rcl_interfaces/GetParameters")
        kind = "rcl_interfaces/SetParametersAtomically"
        self._set = bus.service_client(f"{self._node}/set_parameters_atomically", kind)

    def _read(self) -> np.ndarray:
        values = self._get({"names": list(STIFFNESS)}).values
        if [each.type for each in values] != [DOUBLE] * len(STIFFNESS):
            raise ServiceError(f"{self._node} lacks CRISP's {', '.join(STIFFNESS)}. Check robot.controller.")
        return np.array([each.double_value for each in values])

    def _write(self, diagonal: np.ndarray) -> None:
        parameters = [parameter(self._bus, name, float(value)) for name, value in zip(STIFFNESS, diagonal)]
        result = self._set({"parameters": parameters}).result
        if not result.successful:
            raise ServiceError(f"{self._node} refused it: {result.reason}")


def parameter(bus: Bus, name: str, value: float | str) -> Any:
    kind, field = (_STRING, "string_value") if isinstance(value, str) else (DOUBLE, "double_value")
    return bus.message("rcl_interfaces/Parameter", {"name": name, "value.type": kind, f"value.{field}": value})
