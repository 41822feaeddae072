"""The terminal's keys as the operator's words."""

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
from contextlib import contextmanager, suppress

from vla_rl.contracts import RunError
from vla_rl_robot.driver import MOVES
from vla_rl_robot.teleop.operator import REPEAT_DELAY_S

# A terminal cannot tell Shift from Caps Lock, so a letter means the same in either case, and none of them arms.
KEYS = {
    **{" ": "stop", "\x1b": "stop", "!": "arm", "*": "recover", "\n": "go"},
    **{"y": "success", "n": "keep", "x": "discard", "g": "gripper", "t": "takeover", "p": "handback"},
    **dict(zip("wsadeqjlikuo", MOVES, strict=True)),
}
HELP = (
    "Keys: SPACE stop, ! arm, * recover, ENTER go | y success, n keep as a failure, x discard | "
    "w/s a/d e/q move, j/l i/k u/o turn, g gripper | t take over, p hand back to the policy"
)
_SEQUENCE = re.compile("\x1b.*", re.DOTALL)  # an arrow key sends ESC [ A, which must not steer


def words_of(typed: str) -> list[str]:
    return [KEYS[key] for key in _SEQUENCE.sub("\x1b", typed).lower() if key in KEYS]


class Repeats:
    """A terminal repeats a held key. That keeps a motion going, but must not toggle the gripper to and fro."""

    def __init__(self) -> None:
        self._toggled_at = -math.inf

    def counts(self, word: str, now: float) -> bool:
        before, self._toggled_at = self._toggled_at, now if word == "gripper" else -math.inf
        return word != "gripper" or now - before > REPEAT_DELAY_S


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
    done, before, repeats = threading.Event(), termios.tcgetattr(terminal), Repeats()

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
