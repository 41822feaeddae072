"""A gamepad, through pygame and SDL's game controller layer, which gives every model the same layout."""

import os
from typing import Any

from vla_rl.contracts import InputError, require_extra
from vla_rl_robot.teleop.device import Device, DeviceLostError, Reading

_SDL = {
    "SDL_VIDEODRIVER": "dummy",  # events need a display, and there may be none
    "SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS": "1",
    "SDL_NO_SIGNAL_HANDLERS": "1",  # Ctrl-C must still end the command
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_FULL = 32767
_BUTTONS = ("a", "b", "x", "y", "back", "start", "leftstick", "rightstick", "leftshoulder", "rightshoulder")
_TRIGGERS = {"lefttrigger": "TRIGGERLEFT", "righttrigger": "TRIGGERRIGHT"}  # buttons, from half of their travel
_WORDS = {
    **{"stop": "righttrigger", "go": "start", "close": "a", "open": "b"},
    **{"success": "y", "keep": "x", "discard": "back", "takeover": "leftshoulder", "handback": "rightshoulder"},
}


def load_pygame() -> Any:
    """With its events and controllers started."""
    require_extra("robot", "robot.teleop.device=gamepad", "pygame")
    for name, value in _SDL.items():
        os.environ.setdefault(name, value)
    import pygame
    import pygame._sdl2.controller  # documented, though under a private name

    pygame.display.init()
    pygame._sdl2.controller.init()
    return pygame


class Gamepad(Device):
    """The left stick moves in the plane, the right one lifts and yaws, and the D-pad rolls and pitches."""

    name = "gamepad"
    buttons = (*_BUTTONS, *_TRIGGERS)
    default_words = _WORDS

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
        down = [button(name.upper()) for name in _BUTTONS]
        # A press that began and ended since the last call has left only its events.
        pressed = {event.button for event in events if event.type == pygame.CONTROLLERBUTTONDOWN}
        touched = [int(getattr(pygame, f"CONTROLLER_BUTTON_{name.upper()}") in pressed) for name in _BUTTONS]
        return [Reading(axes, [*map(max, down, touched), *triggers]), Reading(axes, [*down, *triggers])]

    def close(self) -> None:
        self._pad.quit()

    def _axis(self, name: str) -> float:
        return float(self._pad.get_axis(getattr(self._pygame, f"CONTROLLER_AXIS_{name}"))) / _FULL

    def _button(self, name: str) -> int:
        return int(self._pad.get_button(getattr(self._pygame, f"CONTROLLER_BUTTON_{name}")))
