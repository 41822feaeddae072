"""Simulators whose workers die or freeze as a folder of notes says. Each note strikes once, whoever finds it."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.toy_sims import Line, LineConfig

NOTES = "VLA_RL_TEST_FAULTS"  # a variable, so that the run's settings are those of one without faults
SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
_calls = Counter()


def plant(folder, faults):
    """`faults` are (how, where, call): the first worker to make that call of start, reset or step is struck."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (how, where, call) in enumerate(faults):
        (folder / f"{where}-{call}-{how}-{number}").touch()


def _pass(where):
    _calls[where] += 1
    for note in Path(os.environ[NOTES]).glob(f"{where}-{_calls[where]}-*") if NOTES in os.environ else ():
        with suppress(FileNotFoundError):
            note.unlink()
            if (how := note.name.split("-")[2]) in SIGNALS:
                os.kill(os.getpid(), SIGNALS[how])
            while how == "held" and note.with_name("hold").exists():  # so that a test can strike something else
                time.sleep(0.05)


class Faulty:
    """Put it before a `WorldConfig`, and give that workers."""

    def open_in_process(self, slots):
        _pass("start")
        return super().open_in_process(slots)

    def make_world(self):
        world = super().make_world()
        reset, act = world.reset, world.act
        world.reset = lambda episode: _pass("reset") or reset(episode)
        world.act = lambda action: _pass("step") or act(action)
        return world


@dataclass
class FaultyLine(Faulty, LineConfig):
    pass


class _ShownLine(Line):
    def expert_action(self, imperfection):
        return np.array([0.6 + self.x / 10, 0.0], np.float32)


@dataclass
class _ShownLineConfig(LineConfig):
    def make_world(self):
        return _ShownLine(self)


@dataclass
class FaultyLineWithExpert(Faulty, _ShownLineConfig):
    pass
