import os
import pty
import string
import subprocess
import sys
import termios
import time
import tty

import pytest

from vla_rl_robot.driver import WORDS
from vla_rl_robot.teleop.inputs import KEYS, RepeatFilter, listen_to_keyboard, words_of

LISTENER = """
import fcntl, queue, termios
from vla_rl_robot.teleop.inputs import listen_to_keyboard
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
words = queue.Queue()
with listen_to_keyboard(words.put) as usable:
    print(usable, flush=True)
    print(*(words.get(timeout=30) for _ in range(3)))
"""


def test_every_key_is_a_word_that_the_bridge_knows():
    assert set(KEYS.values()) <= set(WORDS)


@pytest.mark.parametrize("typed", ["\x1b[A", "\x1bOA", "\x1bOR", "\x1b[1;5A"])
def test_an_arrow_or_function_key_stops_and_never_arms(typed):
    assert words_of(typed) == ["stop"]


def test_caps_lock_changes_nothing_and_no_letter_arms_or_recovers():
    assert words_of(string.ascii_uppercase) == words_of(string.ascii_lowercase)
    assert not {"arm", "recover"} & set(words_of(string.ascii_letters))
    assert words_of("AY!*") == ["left", "success", "arm", "recover"]


def test_without_a_terminal_nothing_is_heard():
    with listen_to_keyboard(pytest.fail) as usable:
        assert not usable


def test_keys_count_at_once_but_not_those_typed_before_and_the_terminal_is_restored():
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(ours)
    os.write(ours, b"!\n")
    with subprocess.Popen(
        [sys.executable, "-c", LISTENER], stdin=theirs, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert process.stdout.readline() == "True\n"
        termios.tcsetattr(ours, termios.TCSANOW, before)  # as a shell does between Ctrl-Z and `fg`
        deadline = time.monotonic() + 20
        while termios.tcgetattr(ours)[tty.LFLAG] & termios.ICANON:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        os.write(ours, b"w y")
        assert process.stdout.readline() == "forward stop success\n"
    assert termios.tcgetattr(ours) == before
    os.close(ours)
    os.close(theirs)


def test_a_held_gripper_key_toggles_once_and_a_held_move_key_goes_on():
    held, repeats = [0.0, 0.66, 0.7, 0.74, 1.5], RepeatFilter()
    assert [repeats.counts("gripper", now) for now in (*held, 2.5)] == [True, False, False, False, False, True]
    assert all(repeats.counts("forward", 3 + now) for now in held)
