"""The settings of `robot=franka_direct`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from vla_rl.contracts import InputError, require
from vla_rl_robot.config import FrankaConfig
from vla_rl_robot.safety.messages import vector
from vla_rl_robot.settings import PHASES

_STIFFEST = 3000  # N/m: the most that libfranka allows its own controller


@dataclass(frozen=True)
class StiffnessConfig:
    """`robot.stiffness.*`: the controller's stiffness, wherever `robot.compliance` sets none."""

    translation: float = 1000.0  # N/m
    rotation: float = 50.0  # Nm/rad
    posture: float = 5.0  # Nm/rad: with pose targets, keeps the elbow near where control began
    joints: tuple[float, ...] = (300.0, 300.0, 300.0, 300.0, 100.0, 75.0, 30.0)  # Nm/rad, with joint actions

    def __post_init__(self) -> None:
        for name, least, most in (("translation", 10, _STIFFEST), ("rotation", 1, 300), ("posture", 0, 100)):
            value = getattr(self, name)
            require(least <= value <= most, f"robot.stiffness.{name}", value, f"from {least} to {most}")
        joints = vector(self.joints, 7)
        inside = joints is not None and joints.min() >= 1 and joints.max() <= 1000
        require(inside, "robot.stiffness.joints", self.joints, "seven numbers from 1 to 1000")


@dataclass(frozen=True)
class ReflexConfig:
    """`robot.reflex.*`: the contact at which the arm stops itself, whatever this computer does."""

    force: float = 30.0  # N on each axis of the tool, and Nm about it
    torque: float = 20.0  # Nm on each joint

    def __post_init__(self) -> None:
        for name in ("force", "torque"):
            value = getattr(self, name)
            require(0 < value <= 100, f"robot.reflex.{name}", value, "above 0 and at most 100")


@dataclass(frozen=True)
class CaptureConfig:
    """`robot.capture.*`: the mode that every camera is asked for. Files and streams keep their own."""

    width: int = 640
    height: int = 480
    fps: int = 30

    def __post_init__(self) -> None:
        for name, least, most in (("width", 16, 4096), ("height", 16, 4096), ("fps", 1, 300)):
            value = getattr(self, name)
            require(least <= value <= most, f"robot.capture.{name}", value, f"from {least} to {most}")


@dataclass
class DirectSettings(FrankaConfig):
    _name: ClassVar[str] = "franka_direct"

    host: str | None = None  # the control unit's address
    waive_realtime: bool = False  # run without a real-time kernel or priority
    stiffness: StiffnessConfig = field(default_factory=StiffnessConfig)
    reflex: ReflexConfig = field(default_factory=ReflexConfig)
    capture: CaptureConfig = field(default_factory=CaptureConfig)

    def __post_init__(self) -> None:
        if self.virtual:
            raise InputError("robot=franka_direct has no virtual arm. Rehearse with robot=virtual.")
        named = self.host is not None and bool(self.host.strip())
        require(named, "robot.host", self.host, "the address of the arm's control unit, as for Desk")
        super().__post_init__()
        for key, value in self.compliance.given().items():
            require(bool(np.max(value) <= _STIFFEST), key, value, f"at most {_STIFFEST} with robot=franka_direct")

    def unused_keys(self) -> dict[str, str]:
        unused, given = super().unused_keys(), self.compliance.given()
        for part in ("translation", "rotation"):
            keys = [f"robot.compliance.{phase}.{part}" for phase in PHASES]
            if all(key in given for key in keys):
                unused[f"stiffness.{part}"] = f"{' and '.join(keys)} replace it"
        return unused

    def advice(self, missing: str) -> str:
        if missing in ("state", "gripper"):
            return f"It comes by UDP from {self.host}: check that no firewall on this computer drops it."
        source = self.sources()[missing].source
        return f"{source} opened but gave no frame. Check its cable, and that it offers the size of robot.capture.*."
