"""The `robot.teleop.*` settings."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from vla_rl.contracts import InputError, require, unknown
from vla_rl_robot.teleop.joystick import check_mapping

DEVICES = ("spacemouse", "gamepad")


@dataclass(frozen=True)
class TeleopConfig:
    """Every device has six axes, as its user sees them: forward, left, up, and right-handed turns about these."""

    device: str | None = None
    axes: tuple[int | None, ...] = (0, 1, 2, 3, 4, 5)  # the device's axis for the base's x, y, z, roll, pitch and yaw
    scales: tuple[float, ...] = (1.0,) * 6  # the share of the speed limit at full travel; negative to reverse
    dead_zone: float = 0.1  # as a share of the travel
    buttons: dict[str, Any] = field(default_factory=dict)  # a button's name by word, over the device's own; null: none

    def __post_init__(self) -> None:
        if self.device is not None and self.device not in DEVICES:
            raise unknown("robot.teleop.device", self.device, DEVICES)
        check_mapping("robot.teleop.", self.axes, self.scales, dict.fromkeys(self.buttons, 0))
        present = all(each is None or each < 6 for each in self.axes)
        require(present, "robot.teleop.axes", self.axes, "six axes, each from 0 to 5 or null")
        require(max(map(abs, self.scales)) <= 1, "robot.teleop.scales", self.scales, "six numbers from -1 to 1")
        require(0 <= self.dead_zone <= 0.5, "robot.teleop.dead_zone", self.dead_zone, "from 0 to 0.5")
        for word, name in self.buttons.items():
            require(name is None or isinstance(name, str), f"robot.teleop.buttons.{word}", name, "a button's name")
        if self.device is None:
            for each in fields(self):
                if getattr(self, each.name) not in (each.default, {}):
                    raise InputError(
                        f"robot.teleop.{each.name} would have no effect, since there is no device. "
                        f"Add robot.teleop.device={'|'.join(DEVICES)}, or leave it out."
                    )
