"""What a SpaceMouse and a gamepad have in common: being read, lost and found again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import InputError, unknown
from vla_rl_robot.driver import Twist
from vla_rl_robot.teleop.config import TeleopConfig
from vla_rl_robot.teleop.joystick import Joystick

_RETRY_S = 1.0


class DeviceLostError(Exception):
    """Its text follows the device's name: "was unplugged"."""


@dataclass(frozen=True)
class Reading:
    axes: Sequence[float]  # [6] from -1 to 1: forward, left, up, and right-handed turns about these
    buttons: Sequence[int]  # in the order of `Device.buttons`


class Device(ABC):
    """Making one opens it, or raises an InputError. Only the thread that made it may use it."""

    name: str
    buttons: Sequence[str]
    default_words: dict[str, str]  # a button's name by word

    @abstractmethod
    def read(self, now: float) -> list[Reading]:
        """Every state since the last call, so that no short press is lost. It does not block."""

    @abstractmethod
    def close(self) -> None: ...


class DeviceReader:
    """Turns a device's readings into words and a twist. Losing one that was steering holds the arm."""

    def __init__(
        self,
        config: TeleopConfig,
        connect: Callable[[], Device],
        say: Callable[[str], None],
        stop: Callable[[str], None],
    ) -> None:
        self._config, self._connect, self._say, self._stop = config, connect, say, stop
        self.twist: Twist | None = None
        self._device: Device | None = None
        self._retry_at = 0.0
        self._open()

    def poll(self, now: float) -> None:
        if self._device is None:
            self._reconnect(now)
            return
        try:
            for reading in self._device.read(now):
                self.twist = Twist(now, self._joystick.update(np.clip(reading.axes, -1, 1).tolist(), reading.buttons))
        except DeviceLostError as cause:
            name, steered = self._device.name, self.twist is not None and self.twist.motion.any()
            self.twist, self._retry_at = None, now + _RETRY_S
            if steered:
                self._stop(f"a {name} that {cause} while it steered")
            self.close()
            print(f"The {name} {cause}. Its axes and buttons do nothing until it is back.", flush=True)

    def close(self) -> None:
        if self._device is not None:
            self._device.close()
        self._device = None

    def _reconnect(self, now: float) -> None:
        if now >= self._retry_at:
            self._retry_at = now + _RETRY_S
            with suppress(InputError):
                self._open()
                print(f"Connected again. {self.help}", flush=True)

    def _open(self) -> None:
        config, device = self._config, self._connect()
        try:
            names = _button_names(config, device)
        except InputError:
            device.close()
            raise
        buttons = {word: device.buttons.index(name) for word, name in names.items()}
        self._joystick = Joystick("robot.teleop.", config.axes, config.scales, buttons, self._say, config.dead_zone)
        listed = ", ".join(f"{name} = {word}" for word, name in names.items())
        self._device, self.help = device, f"Buttons of the {device.name}: {listed or 'none'}"


def _button_names(config: TeleopConfig, device: Device) -> dict[str, str]:
    """By word. A button that the user has given a word loses the one that it had."""
    given = {word: name.lower() for word, name in config.buttons.items() if name is not None}
    for word, name in given.items():
        if name not in device.buttons:
            raise unknown(f"button of the {device.name} in robot.teleop.buttons.{word}:", name, device.buttons)
    defaults = device.default_words.items()
    return {word: name for word, name in defaults if word not in config.buttons and name not in given.values()} | given
