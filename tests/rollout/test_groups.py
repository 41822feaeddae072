"""Simulation and inference overlap, and yet no batch depends on timing."""

import os
import time
from dataclasses import dataclass

import numpy as np
import pytest

from tests.toy_sims import LineConfig
from vla_rl.contracts import Episode
from vla_rl.rollout.play import Player, play

PLAN = [Episode("line", index % 2, "train", index) for index in range(23)]


@dataclass
class Jittery(LineConfig):
    def make_world(self):
        world = super().make_world()
        act = world.act
        world.act = lambda action: time.sleep(os.urandom(1)[0] * 1e-5) or act(action)
        return world


class Noting(Player):
    overlaps = True

    def __init__(self):
        self.events = []

    def act(self, observation, playing):
        self.events.append(("act", [(each.number, each.slot) for each in playing]))
        return np.array([np.full((1, 2), 0.95 if each.number else 0.01) for each in playing], np.float32)

    def on_step(self, step, playing):
        self.events.append(("on_step", [(each.number, each.slot) for each in playing]))


def events(config):
    actor = Noting()
    with config.open() as env:
        outcomes = play(env, PLAN, actor, 0)
    assert [(each.success, each.steps) for each in outcomes] == [(False, 6)] + [(True, 3)] * 22
    return actor.events


@pytest.mark.slow
def test_batches_are_the_same_whichever_worker_answers_first():
    assert events(Jittery(slots=6, groups=2, workers=3)) == events(LineConfig(slots=6, groups=2))


def test_the_policy_acts_for_one_group_while_the_other_is_stepping():
    def most_under_way(groups):
        kinds = [kind for kind, _ in events(LineConfig(slots=6, groups=groups))]
        return np.cumsum([1 if kind == "act" else -1 for kind in kinds]).max()

    assert [most_under_way(groups) for groups in (1, 2, 3)] == [1, 2, 3]


def test_a_slow_episode_stalls_no_other_slot():
    beside = {each for _, batch in events(LineConfig(slots=6, groups=2)) if (0, 0) in batch for each in batch}
    assert sum(slot == 2 for _, slot in beside) == 2
