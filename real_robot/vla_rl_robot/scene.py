"""The `robot.scene.*` settings, which describe the virtual Franka."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import bounded, require, unknown
from vla_rl_robot.safety.checks import vector

CHOICES = {
    "controller": ("serl", "franka_ros", "crisp", "franky"),
    "reflex_report": ("mode", "silent", "frozen"),
    "hand": ("goals", "crisp_adapter"),
    "clock": ("real", "simulated"),
}


@dataclass(frozen=True)
class SceneConfig:
    """Of the virtual Franka. The first two are the tabletop simulator's."""

    randomise: Any = False
    shift: str | None = None
    rig: int | None = None  # every episode has the variation drawn for this number, as in one lab; null: its own
    delay_s: float | None = bounded(None, ge=0, le=1)  # of every command, in place of a drawn one

    controller: str | None = None  # null: serl under ROS 1, and otherwise crisp
    reflex_report: str | None = None  # null: silent under ROS 2, and otherwise mode
    hand: str = "goals"  # how robot=virtual commands the hand
    clock: str = "real"

    payload_kg: float = bounded(0.0, ge=0, le=3)  # that the arm does not know of
    tool_offset: Any = None  # [x, y, z] from the true tool to the reported one, on the tool's axes
    camera_offsets: Any = None  # by role: a move [x, y, z] and a rotation vector, on the camera's own axes
    camera_delay_s: float = bounded(0.0, ge=0, le=1)  # which the frames' stamps do not show

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise unknown(f"robot.scene.{name}", value, choices)
        if self.tool_offset is not None:
            small = _within(self.tool_offset, [0.2] * 3)
            require(small, "robot.scene.tool_offset", self.tool_offset, "[x,y,z], each within 0.2 m")
        if self.camera_offsets is not None:
            by_role = isinstance(self.camera_offsets, dict)
            require(
                by_role, "robot.scene.camera_offsets", self.camera_offsets, "a table by role, such as {scene: [...]}"
            )
            for role, offset in self.camera_offsets.items():
                small = _within(offset, [0.5] * 3 + [1.0] * 3)
                require(small, f"robot.scene.camera_offsets.{role}", offset, "[x,y,z,rx,ry,rz], within 0.5 m and 1 rad")


def _within(given: Any, bounds: list[float]) -> bool:
    values = vector(given, len(bounds))
    return values is not None and bool((np.abs(values) <= bounds).all())
