"""The settings of `robot=virtual`, which needs no ROS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from vla_rl.contracts import Robot, require
from vla_rl_robot.config import FrankaConfig
from vla_rl_robot.driver import Driver


@dataclass
class VirtualConfig(FrankaConfig):
    _name: ClassVar[str] = "virtual"
    has_middleware: ClassVar[bool] = False

    virtual: bool = True

    def __post_init__(self) -> None:
        require(self.virtual, "robot.virtual", False, "true for robot=virtual")
        super().__post_init__()
        if self.scene.clock == "simulated":
            require(self.unattended, "robot.unattended", False, "true: no person keeps up with a simulated clock")

    def open(self) -> Robot:
        if self.scene.clock == "real":
            return super().open()
        from vla_rl_robot.lockstep import Lockstep

        return Lockstep(self, self.spec()).env

    def connect(self, say: Callable[[str], None]) -> Driver:
        raise AssertionError("its bridge is handed the virtual arm's own socket")

    def advice(self, missing: str) -> str:
        return "The machine may be too busy: raise robot.connect_s."
