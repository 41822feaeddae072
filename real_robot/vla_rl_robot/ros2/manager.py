"""ros2_control's controller_manager, through the fields that Humble and Jazzy share. Every call blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vla_rl_robot.ros.bus import Bus, ServiceError
from vla_rl_robot.ros2.parameters import parameter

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


class ControllerManager:
    def __init__(self, name: str, bus: Bus) -> None:
        self._name, self._bus = name, bus
        self._calls = {
            service: bus.service_client(f"{name}/{service}", f"controller_manager_msgs/{kind}")
            for service, kind in _SERVICES.items()
        }
        self._set_parameters = bus.service_client(f"{name}/set_parameters", "rcl_interfaces/SetParameters")

    def controllers(self) -> dict[str, Any]:
        """ControllerState by name."""
        return {each.name: each for each in self._calls["list_controllers"]({}).controller}

    def hardware(self, interfaces: Sequence[str]) -> list[Any]:
        """The HardwareComponentState of each component that has one of these command interfaces, or else of all."""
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
