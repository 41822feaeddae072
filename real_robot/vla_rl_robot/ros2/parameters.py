"""CRISP's stiffness, which is among its controller's parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from vla_rl_robot.ros.bus import Bus, ServiceError
from vla_rl_robot.ros.stiffness import StiffnessClient
from vla_rl_robot.ros2.settings import Ros2Settings

STIFFNESS = tuple(f"task.k_{part}_{axis}" for part in ("pos", "rot") for axis in "xyz")
DOUBLE, _STRING = 3, 4  # of rcl_interfaces/ParameterType


class ParameterClient(StiffnessClient):
    """CRISP derives its damping from its stiffness, unless the user has set it."""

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
