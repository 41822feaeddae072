"""A SpaceMouse or a gamepad: reading it, and reconnecting when it is lost."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, require_extra, unknown
from vla_rl_robot.driver import Twist
from vla_rl_robot.settings import TeleopConfig
from vla_rl_robot.teleop.joystick import Joystick

_RETRY_S = 1.0

# It reports all the time while its cap is pushed, and not at all at rest. So silence is rest after a report of
# zeros or none at all, and a lost radio link after any other.
_SILENT_S = 0.2
_AT_REST = 0.05
_QUEUE = 64  # reports that Linux keeps for a reader
_SIDE_BUTTONS = (("left", "right"), ("menu", "fit"), ("btn_1", "btn_2"))  # the models' names for their first two

_SDL = {
    "SDL_VIDEODRIVER": "dummy",  # events need a display, and there may be none
    "SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS": "1",
    "SDL_NO_SIGNAL_HANDLERS": "1",  # Ctrl-C must still end the command
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_FULL_TRAVEL = 32767
_GAMEPAD_BUTTONS = ("a", "b", "x", "y", "back", "start", "leftstick", "rightstick", "leftshoulder", "rightshoulder")
_TRIGGERS = {"lefttrigger": "TRIGGERLEFT", "righttrigger": "TRIGGERRIGHT"}  # buttons, from half of their travel
_GAMEPAD_WORDS = {
    **{"stop": "righttrigger", "go": "start", "close": "a", "open": "b"},
    **{"success": "y", "keep": "x", "discard": "back", "takeover": "leftshoulder", "handback": "rightshoulder"},
}


class DeviceLostError(Exception):
    """A device is gone. The text completes a sentence about it, such as "was unplugged"."""


@dataclass(frozen=True)
class Reading:
    axes: Sequence[float]  # [6] from -1 to 1: forward, left, up, and right-handed turns about these
    buttons: Sequence[int]  # in the order of `InputDevice.buttons`


class InputDevice(ABC):
    """The constructor opens the device, or raises an InputError. Only the thread that made it may use it."""

    name: str
    buttons: Sequence[str]
    default_words: dict[str, str]  # a button's name by word

    @abstractmethod
    def read(self, now: float) -> list[Reading]:
        """Return every reading since the last call, so that no short press is lost. This does not block."""

    @abstractmethod
    def close(self) -> None: ...


class DeviceReader:
    """Turns a device's readings into the operator's words and a twist. Losing it while it steers holds the arm."""

    def __init__(
        self,
        config: TeleopConfig,
        connect: Callable[[], InputDevice],
        say: Callable[[str], None],
        stop: Callable[[str], None],
    ) -> None:
        self._config, self._connect, self._say, self._stop = config, connect, say, stop
        self.twist: Twist | None = None
        self._device: InputDevice | None = None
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


class SpaceMouse(InputDevice):
    """A 3Dconnexion SpaceMouse, through pyspacemouse."""

    name = "SpaceMouse"

    def __init__(self) -> None:
        require_extra("robot", "robot.teleop.device=spacemouse", "pyspacemouse")
        import pyspacemouse

        try:
            found = pyspacemouse.get_connected_devices()
        except RuntimeError as error:
            raise InputError(
                "robot.teleop.device=spacemouse needs the hidapi library. Run `sudo apt-get install libhidapi-hidraw0`."
            ) from error
        if not found:
            raise InputError("robot.teleop.device=spacemouse, but no SpaceMouse is connected. Plug one in.")
        self._readings: list[Reading] = []
        try:
            self._mouse = pyspacemouse.open(
                callback=lambda state: self._readings.append(
                    Reading([state.x, state.y, state.z, state.roll, state.pitch, state.yaw], list(state.buttons))
                ),
                axis_convention=pyspacemouse.AxisConvention.ROS,
            )
        except RuntimeError as error:
            vendor = pyspacemouse.get_device_specs()[found[0]].vendor_id
            raise InputError(
                f"The {found[0]} cannot be opened, most likely for lack of permission. Write\n"
                f'  KERNEL=="hidraw*", ATTRS{{idVendor}}=="{vendor:04x}", MODE="0660", GROUP="plugdev"\n'
                "into /etc/udev/rules.d/70-spacemouse.rules, join that group, and plug it in again."
            ) from error
        self.buttons = [name.lower() for name in self._mouse.info.button_names]
        sides = next((pair for pair in _SIDE_BUTTONS if set(pair) <= set(self.buttons)), ())
        self.default_words = dict(zip(("close", "open"), sides, strict=False))
        self._latest = Reading([0.0] * 6, [0] * len(self.buttons))
        self._opened, self._heard = math.inf, -math.inf

    def read(self, now: float) -> list[Reading]:
        from easyhid import HIDException

        self._readings, self._opened = [], min(self._opened, now)
        try:
            for count in range(_QUEUE):
                self._mouse.read()  # one report
                if len(self._readings) == count:
                    break
        except HIDException as error:
            raise DeviceLostError("was unplugged") from error
        if self._readings:
            self._latest, self._heard = self._readings[-1], now
        elif now - self._heard > _SILENT_S and max(map(abs, self._latest.axes)) > _AT_REST:
            raise DeviceLostError("fell silent")
        if now - self._opened < _SILENT_S:  # the library's first zeros are no measurement
            return []
        return self._readings or [self._latest]

    def close(self) -> None:
        self._mouse.close()


class Gamepad(InputDevice):
    """A gamepad, through pygame and SDL's game controller layer, which gives every model the same layout.

    The left stick moves in the plane, the right one lifts and yaws, and the D-pad rolls and pitches.
    """

    name = "gamepad"
    buttons = (*_GAMEPAD_BUTTONS, *_TRIGGERS)
    default_words = _GAMEPAD_WORDS

    def __init__(self) -> None:
        pygame = self._pygame = load_pygame()
        controllers = pygame._sdl2.controller
        pygame.event.clear()  # which also looks for new devices
        known = [index for index in range(controllers.get_count()) if controllers.is_controller(index)]
        if not known and controllers.get_count():
            raise InputError(
                "robot.teleop.device=gamepad, but SDL does not know the layout of the joystick that is connected. "
                "Give its mapping in the variable SDL_GAMECONTROLLERCONFIG."
            )
        if not known:
            raise InputError(
                "robot.teleop.device=gamepad, but no gamepad was found. Plug one in, and check that you may read its "
                "/dev/input/event* file."
            )
        try:
            self._pad = controllers.Controller(known[0])
        except pygame.error as error:
            raise InputError(f"The gamepad cannot be opened: {error}. Plug it in again.") from error

    def read(self, now: float) -> list[Reading]:
        pygame, axis, button = self._pygame, self._axis, self._button
        events = pygame.event.get()
        if not self._pad.attached():
            raise DeviceLostError("was unplugged")
        roll, pitch = button("DPAD_RIGHT") - button("DPAD_LEFT"), button("DPAD_UP") - button("DPAD_DOWN")
        axes = [-axis("LEFTY"), -axis("LEFTX"), -axis("RIGHTY"), roll, pitch, -axis("RIGHTX")]  # SDL: right and down
        triggers = [int(axis(name) > 0.5) for name in _TRIGGERS.values()]
        down = [button(name.upper()) for name in _GAMEPAD_BUTTONS]
        # A press that began and ended since the last call has left only its events.
        pressed = {event.button for event in events if event.type == pygame.CONTROLLERBUTTONDOWN}
        touched = [int(getattr(pygame, f"CONTROLLER_BUTTON_{name.upper()}") in pressed) for name in _GAMEPAD_BUTTONS]
        return [Reading(axes, [*map(max, down, touched), *triggers]), Reading(axes, [*down, *triggers])]

    def close(self) -> None:
        self._pad.quit()

    def _axis(self, name: str) -> float:
        return float(self._pad.get_axis(getattr(self._pygame, f"CONTROLLER_AXIS_{name}"))) / _FULL_TRAVEL

    def _button(self, name: str) -> int:
        return int(self._pad.get_button(getattr(self._pygame, f"CONTROLLER_BUTTON_{name}")))


def load_pygame() -> Any:
    """Import pygame, and start its events and controllers."""
    require_extra("robot", "robot.teleop.device=gamepad", "pygame")
    for name, value in _SDL.items():
        os.environ.setdefault(name, value)
    import pygame
    import pygame._sdl2.controller  # documented, though under a private name

    pygame.display.init()
    pygame._sdl2.controller.init()
    return pygame


def _button_names(config: TeleopConfig, device: InputDevice) -> dict[str, str]:
    """Return each word's button. A button that the user has given a word loses its default one."""
    given = {word: name.lower() for word, name in config.buttons.items() if name is not None}
    for word, name in given.items():
        if name not in device.buttons:
            raise unknown(f"button of the {device.name} in robot.teleop.buttons.{word}:", name, device.buttons)
    defaults = device.default_words.items()
    return {word: name for word, name in defaults if word not in config.buttons and name not in given.values()} | given
