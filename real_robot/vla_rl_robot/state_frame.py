"""`robot.state_frame`: reporting the tool's position in the world frame of the simulator that a policy learnt in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import require, unknown
from vla_rl_robot.safety.messages import vector

_KEY = "robot.state_frame"
_GRIP_SITE = (0.0, 0.0, 0.2035 - 0.2104)  # from joint 7, robosuite's lies at 0.2035 m and a Franka Hand's at 0.2104 m


@dataclass(frozen=True)
class StateFrame:
    """A world frame whose axes are parallel to those of the arm's base, as the actions' axes are."""

    base_position: tuple[float, ...] = (0.0, 0.0, 0.0)  # of the arm in that world
    tool_offset: tuple[float, ...] = (0.0, 0.0, 0.0)  # from the arm's tool centre to that world's, in the tool's axes
    name: str = "world"  # for `EnvSpec.state_frame`

    @classmethod
    def of(cls, value: Any) -> StateFrame:
        """Parse a preset's name, or a table of `base_position` and `tool_offset`."""
        if not isinstance(value, dict):
            if not isinstance(value, str) or value not in PRESETS:
                raise unknown(_KEY, value, PRESETS)
            return PRESETS[value]
        keys = ("base_position", "tool_offset")
        for key, given in value.items():
            if key not in keys:
                raise unknown("key", f"{_KEY}.{key}", [f"{_KEY}.{each}" for each in keys])
            require(vector(given, 3) is not None, f"{_KEY}.{key}", given, "[x,y,z] in metres")
        require("base_position" in value, _KEY, value, "a preset, or a table with `base_position`")
        return cls(tuple(map(float, value["base_position"])), tuple(map(float, value.get("tool_offset", (0, 0, 0)))))

    def __str__(self) -> str:
        if self.name == "base":
            return self.name
        return f"base at {list(self.base_position)}, tool offset {[round(each, 6) for each in self.tool_offset]}"

    def convert(self, state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Convert a state, with or without a batch axis, from the base frame to this frame."""
        axis, w = state["eef_quat"][..., :3], state["eef_quat"][..., 3:]
        twice = 2 * np.cross(axis, self.tool_offset)
        lever = self.tool_offset + w * twice + np.cross(axis, twice)
        converted = {**state, "eef_pos": state["eef_pos"] + lever + self.base_position}
        if "eef_vel" in state:
            linear, angular = state["eef_vel"][..., :3], state["eef_vel"][..., 3:]
            converted["eef_vel"] = np.concatenate((linear + np.cross(angular, lever), angular), axis=-1)
        return converted


PRESETS = {
    "base": StateFrame(name="base"),
    "libero_table": StateFrame((-0.66, 0.0, 0.912), _GRIP_SITE),  # libero_spatial, libero_goal and the kitchens
    "libero_floor": StateFrame((-0.6, 0.0, 0.0), _GRIP_SITE),  # libero_object
    "libero_living_room": StateFrame((-0.51, 0.0, 0.42), _GRIP_SITE),
    "libero_study": StateFrame((-0.75, 0.0, 0.912), _GRIP_SITE),
}
