"""Through the real pygame and SDL, with SDL's own virtual controller plugged in."""

import ctypes
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from vla_rl.contracts import InputError
from vla_rl_robot.settings import TeleopConfig
from vla_rl_robot.teleop.devices import DeviceReader, Gamepad, load_pygame

pytestmark = pytest.mark.skipif(not find_spec("pygame"), reason="needs `make install`")
# SDL_gamecontroller.h. A stick is positive to the right and downwards.
LEFT_X, LEFT_Y, RIGHT_X, RIGHT_Y, LEFT_TRIGGER, RIGHT_TRIGGER = range(6)
A, B, X, Y, BACK, GUIDE, START, _, _, LEFT_SHOULDER, RIGHT_SHOULDER, UP, DOWN, LEFT, RIGHT = range(15)
GAME_CONTROLLER = 1


class VirtualPad:
    def __init__(self):
        load_pygame()
        loaded = {each.path for each in psutil.Process().memory_maps()}
        self._sdl = ctypes.CDLL(next(path for path in loaded if "pygame" in path and "libSDL2-2" in path))
        self._sdl.SDL_JoystickOpen.restype = ctypes.c_void_p
        self.said, self.stops, self.now, self.index, self.reader = [], [], 0.0, None, None

    def plug(self):
        self.index = self._sdl.SDL_JoystickAttachVirtual(GAME_CONTROLLER, 6, 15, 0)
        self._joystick = ctypes.c_void_p(self._sdl.SDL_JoystickOpen(self.index))
        return self.push(LEFT_TRIGGER, -1).push(RIGHT_TRIGGER, -1)

    def unplug(self):
        if self.index is not None:
            self._sdl.SDL_JoystickDetachVirtual(self.index)
            self._sdl.SDL_JoystickClose(self._joystick)
        self.index = None
        return self

    def open(self, **keys):
        self.reader = DeviceReader(TeleopConfig("gamepad", **keys), Gamepad, self.said.append, self.stops.append)
        return self

    def push(self, axis, value):
        self._sdl.SDL_JoystickSetVirtualAxis(self._joystick, axis, ctypes.c_int16(round(32767 * value)))
        return self

    def press(self, button, down=True):
        self._sdl.SDL_JoystickSetVirtualButton(self._joystick, button, int(down))
        self._sdl.SDL_JoystickUpdate()
        return self

    def motion(self, after=0.01):
        self.now += after
        self.reader.poll(self.now)
        return np.zeros(6) if self.reader.twist is None else self.reader.twist.motion


@pytest.fixture
def pad(monkeypatch):
    # SDL sees no device of this machine's, whatever is plugged in.
    only_virtual = {"SDL_JOYSTICK_HIDAPI": "0", "SDL_GAMECONTROLLER_IGNORE_DEVICES_EXCEPT": "0x0000/0x0000"}
    for name, value in {"SDL_VIDEODRIVER": "dummy", **only_virtual}.items():
        monkeypatch.setenv(name, value)
    pad = VirtualPad()
    yield pad
    if pad.reader:
        pad.reader.close()
    pad.unplug()


def test_the_sticks_and_the_d_pad_move_the_tool_for_a_person_behind_the_base(pad):
    assert not pad.plug().open().motion().any()
    for axis, stick in {0: LEFT_Y, 1: LEFT_X, 2: RIGHT_Y, 5: RIGHT_X}.items():
        assert pad.push(stick, -0.55).motion() == pytest.approx(0.5 * np.eye(6)[axis], abs=1e-3)
        assert not pad.push(stick, 0.08).motion().any()
    for button, turn in {RIGHT: (1, 0), LEFT: (-1, 0), UP: (0, 1), DOWN: (0, -1)}.items():
        assert pad.press(button).motion() == pytest.approx([0, 0, 0, *turn, 0])
        pad.press(button, down=False)


def test_each_press_is_one_word_however_short_or_long_and_none_arms(pad):
    pad.plug().open().motion()
    for button in range(15):
        pad.press(button).press(button, down=False).motion()
    assert pad.said == ["close", "open", "keep", "success", "discard", "go", "takeover", "handback"]
    pad.said.clear()
    for _ in range(3):
        pad.press(A).motion()
    pad.push(RIGHT_TRIGGER, 1).press(B).motion()
    assert pad.said == ["close", "stop"]


def test_a_stick_or_a_button_that_is_down_from_the_start_counts_only_after_it_was_let_go(pad):
    pad.plug().push(LEFT_X, 1).press(Y).open(buttons={"arm": "y"})
    assert not any(pad.motion().any() for _ in range(3))
    assert pad.said == []
    pad.push(LEFT_X, 0).press(Y, down=False).motion()
    assert pad.push(LEFT_X, 1).press(Y).motion()[1] == -1
    assert pad.said == ["arm"]


@pytest.mark.parametrize("steering", [True, False])
def test_unplugging_it_holds_the_arm_if_it_steered_and_it_can_be_plugged_in_again(pad, steering):
    pad.plug().open().motion()
    assert pad.push(LEFT_Y, steering).motion().any() == steering
    assert not pad.unplug().motion().any()
    assert not pad.motion(after=2).any()
    assert pad.stops == ["a gamepad that was unplugged while it steered"] * steering
    pad.plug().motion(after=2)
    pad.motion()
    assert pad.push(LEFT_Y, -1).motion()[0] == 1


def test_without_a_gamepad_the_command_is_refused(pad):
    with pytest.raises(InputError, match="no gamepad was found"):
        pad.open()
