"""Playing an episode on the virtual Franka by hand, on a simulated clock."""

import numpy as np

from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import Episode
from vla_rl.rollout.play import Player

EPISODE = Episode("pick_place", 0, "val", 0)
UP = np.array([0, 0, 0.1, 0, 0, 0, -1], np.float32)
ATTENDED = "robot.unattended=false", "robot.reset.wait=false"
CLOCK = ("robot.pace.mode=clock",)


def started(*arguments):
    lab = Lockstep(robot_config(*arguments))
    return lab, lab.env.reset([0], [EPISODE])


def step(lab, action, times=1):
    return lab.env.step([0], np.tile(np.float32(action), (1, times, 1)))


def at(lab, **moments):
    """The operator says each word at its time."""
    waiting = dict(moments)

    def operate():
        for word in [word for word, time in waiting.items() if lab.time >= time]:
            lab.bridge.say(word)
            del waiting[word]

    lab.each_tick = operate


def poses(lab, since=0.0):
    return np.array([value for time, kind, value in lab.sent if kind == "pose" and time > since])


def watch(lab, measure):
    """A list that gets `measure()` at each tick from now on."""
    values, before = [], lab.each_tick
    lab.each_tick = lambda: (before(), values.append(measure()))
    return values


class Rising(Player):
    def __init__(self, before_each=lambda playing: None):
        self._before_each = before_each

    def act(self, observation, playing):
        self._before_each(playing[0])
        return UP[None, None]
