"""The operator's inputs on the command's own machine: the keyboard, and perhaps a SpaceMouse or a gamepad."""

import math
import os
import re
import select
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from vla_rl.contracts import RunError
from vla_rl_robot.driver import MOVES, Twist
from vla_rl_robot.settings import TeleopConfig
from vla_rl_robot.teleop.devices import DeviceReader, Gamepad, InputDevice, SpaceMouse
from vla_rl_robot.teleop.operator import REPEAT_DELAY_S

_DEVICES: dict[str, Callable[[], InputDevice]] = {"spacemouse": SpaceMouse, "gamepad": Gamepad}
_POLL_S = 0.01

# A terminal cannot tell Shift from Caps Lock, so a letter means the same in either case, and none of them arms.
KEYS = {
    **{" ": "stop", "\x1b": "stop", "!": "arm", "*": "recover", "\n": "go"},
    **{"y": "success", "n": "keep", "x": "discard", "g": "gripper", "t": "takeover", "p": "handback"},
    **dict(zip("wsadeqjlikuo", MOVES, strict=True)),
}
_KEYBOARD_HELP = (
    "Keys: SPACE stop, ! arm, * recover, ENTER go | y success, n keep as a failure, x discard | "
    "w/s a/d e/q move, j/l i/k u/o turn, g gripper | t take over, p hand back to the policy"
)
_SEQUENCE = re.compile("\x1b.*", re.DOTALL)  # an arrow key sends ESC [ A, which must not steer


@dataclass
class LocalInputs:
    keyboard: bool = False  # whether there is a terminal
    help: str = ""  # the keys and buttons, to be printed once
    twist: Twist | None = None  # the device's latest, which its thread replaces


@contextmanager
def open_inputs(config: TeleopConfig, say: Callable[[str], None], stop: Callable[[str], None]) -> Iterator[LocalInputs]:
    """Listen to all inputs. Their threads call `say` with each word, and `stop` with the cause of a hold."""
    with ExitStack() as stack:
        inputs, lines = LocalInputs(), []
        if config.device is not None:
            connect = _DEVICES[config.device]
            lines.append(stack.enter_context(_reading(lambda: DeviceReader(config, connect, say, stop), inputs, stop)))
        inputs.keyboard = stack.enter_context(listen_to_keyboard(say))
        inputs.help = "\n".join([_KEYBOARD_HELP, *lines] if inputs.keyboard else lines)
        yield inputs


def words_of(typed: str) -> list[str]:
    return [KEYS[key] for key in _SEQUENCE.sub("\x1b", typed).lower() if key in KEYS]


class RepeatFilter:
    """Drops the terminal's repeats of a held gripper key, which would toggle the gripper to and fro."""

    def __init__(self) -> None:
        self._toggled_at = -math.inf

    def counts(self, word: str, now: float) -> bool:
        before, self._toggled_at = self._toggled_at, now if word == "gripper" else -math.inf
        return word != "gripper" or now - before > REPEAT_DELAY_S


@contextmanager
def listen_to_keyboard(say: Callable[[str], None]) -> Iterator[bool]:
    """Call `say` with each key's word, from a thread. Yield whether there is a terminal to listen to."""
    try:
        terminal = sys.stdin.fileno()
        usable = os.tcgetpgrp(terminal) == os.getpgrp()
    except (AttributeError, OSError, ValueError):
        usable = False
    if not usable:
        yield False
        return
    done, before, repeats = threading.Event(), termios.tcgetattr(terminal), RepeatFilter()

    def listen() -> None:
        with suppress(RunError, OSError, termios.error):
            while not done.is_set():
                # After Ctrl-Z and `fg` the shell has left its own mode, in which SPACE would wait for ENTER.
                if os.tcgetpgrp(terminal) == os.getpgrp() and termios.tcgetattr(terminal)[tty.LFLAG] & termios.ICANON:
                    tty.setcbreak(terminal, termios.TCSAFLUSH)
                if select.select([terminal], [], [], 0.05)[0]:
                    if not (typed := os.read(terminal, 1024)):
                        return
                    for word in words_of(typed.decode(errors="replace")):
                        if repeats.counts(word, time.monotonic()):
                            say(word)

    tty.setcbreak(terminal, termios.TCSAFLUSH)  # what was typed before must not arm
    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    try:
        yield True
    finally:
        done.set()
        thread.join()
        with suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSAFLUSH, before)


@contextmanager
def _reading(
    make_reader: Callable[[], DeviceReader], inputs: LocalInputs, stop: Callable[[str], None]
) -> Iterator[str]:
    """Read a device on a thread, and yield its help. That thread also opens it, as SDL demands."""
    done = threading.Event()
    opened: Future[str] = Future()

    def read() -> None:
        try:
            with closing(make_reader()) as reader:
                opened.set_result(reader.help)
                with suppress(RunError):  # the bridge is gone, which the main thread reports
                    while not done.wait(_POLL_S):
                        reader.poll(time.monotonic())
                        inputs.twist = reader.twist
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)
                return
            stop("an error in reading the operator's device")  # which may be how they would stop the arm
            raise

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        yield opened.result()
    finally:
        done.set()
        thread.join()
