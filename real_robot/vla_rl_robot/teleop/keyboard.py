"""The terminal's keys as the operator's words."""

import os
import re
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from vla_rl.contracts import RunError
from vla_rl_robot.driver import MOVES

# A terminal cannot tell Shift from Caps Lock, so a letter means the same in either case, and none of them arms.
KEYS = {
    **{" ": "stop", "\x1b": "stop", "!": "arm", "*": "recover", "\n": "go"},
    **{"y": "success", "n": "keep", "x": "discard", "g": "gripper"},
    **dict(zip("wsadeqjlikuo", MOVES, strict=True)),
}
HELP = (
    "Keys: SPACE stop, ! arm, * recover, ENTER go | y success, n keep as a failure, x discard | "
    "w/s a/d e/q move, j/l i/k u/o turn, g gripper"
)
_SEQUENCE = re.compile("\x1b.*", re.DOTALL)  # an arrow key sends ESC [ A, which must not steer


def words_of(typed: str) -> list[str]:
    return [KEYS[key] for key in _SEQUENCE.sub("\x1b", typed).lower() if key in KEYS]


@contextmanager
def listening(say: Callable[[str], None]) -> Iterator[bool]:
    """Yields whether there is a terminal to listen to."""
    try:
        terminal = sys.stdin.fileno()
        usable = os.tcgetpgrp(terminal) == os.getpgrp()
    except (AttributeError, OSError, ValueError):
        usable = False
    if not usable:
        yield False
        return
    done, before = threading.Event(), termios.tcgetattr(terminal)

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
