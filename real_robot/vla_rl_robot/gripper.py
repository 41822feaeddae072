"""The Franka Hand's settings."""

from __future__ import annotations

from dataclasses import dataclass

from vla_rl.contracts.errors import require


@dataclass(frozen=True)
class GripperConfig:
    speed: float = 0.1  # m/s
    force: float = 20.0  # N
    interval_s: float = 0.5  # the least between two commands: the Franka Hand drops those that come faster

    def __post_init__(self) -> None:
        require(0 < self.speed <= 0.1, "robot.gripper.speed", self.speed, "above 0 and at most 0.1")
        require(0 < self.force <= 70, "robot.gripper.force", self.force, "above 0 and at most 70")
        require(self.interval_s >= 0, "robot.gripper.interval_s", self.interval_s, "0 or more")
