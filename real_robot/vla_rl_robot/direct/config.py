"""`robot=franka_direct`: how its driver is made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from vla_rl_robot.direct.driver import DirectDriver
from vla_rl_robot.direct.settings import DirectSettings
from vla_rl_robot.driver import Driver


@dataclass
class FrankaDirectConfig(DirectSettings):
    def connect(self, say: Callable[[str], None]) -> Driver:
        return DirectDriver(self, say)
