"""A simulator's faults are blamed on it, by name."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import torch

import vla_rl
from vla_rl.contracts import ActionSpec, EnvSpec, InputError, RunError, Task, Verdict, World, WorldConfig
from vla_rl.rollout.play import Player, play


class Scripted(World):
    """After its first action, task 1 returns and shows what the settings say."""

    def __init__(self, config):
        self.config = config

    def reset(self, episode):
        self.faulty, self.point = episode.task == 1, np.zeros(2)

    def act(self, action):
        self.point = np.array(self.config.shows) if self.faulty and self.config.shows else action
        return self.config.returns if self.faulty else False

    def observe(self):
        return {}, {"point": self.point}


@dataclass
class ScriptedConfig(WorldConfig):
    workers: int = 0
    returns: Any = False
    shows: Any = None
    mode: str = "delta"

    def describe(self):
        tasks = self.choose_tasks([Task(index, "go", "go", 3) for index in range(2)])
        return EnvSpec("scripted", "twins", tasks, {}, {"point": 2}, ActionSpec(2, "other", mode=self.mode))

    def make_world(self):
        return Scripted(self)


class Still(Player):
    def act(self, observation, playing):
        return np.zeros((len(playing), 1, 2), np.float32)


def played(**settings):
    with ScriptedConfig(**settings).open() as env:
        return play(env, [env.spec.episode(task, "val", 0) for task in (0, 1)], Still(), 0)


@pytest.mark.parametrize("returned", [0.7, 1.0, np.float32(0), torch.tensor(1.0), None, "True", -1, 10, (True, 0.5)])
def test_a_reward_in_place_of_a_verdict_is_refused(returned):
    with pytest.raises(RunError, match=r"`act` returned .* True for success"):
        played(returns=returned)


@pytest.mark.parametrize("returned", [True, np.True_, 1, np.array([True]), torch.tensor(True), Verdict.SUCCESS])
def test_any_truth_value_is_a_verdict(returned):
    assert [each.success for each in played(returns=returned)] == [False, True]


@pytest.mark.parametrize(
    ("shows", "message"),
    [([0, np.nan], "holds nan after 1"), ([-np.inf, 0], "holds -inf"), ([1e30, 0], r"1e\+30"), ([0, 0, 0], r"\[3\]")],
)
def test_a_broken_observation_is_named(shows, message):
    with pytest.raises(RunError, match=f"simulator's state field 'point' .*{message}"):
        played(shows=shows)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_diverged_episode_is_a_marked_failure(workers):
    outcomes = played(returns=Verdict.DIVERGED, shows=[np.nan, 0], workers=workers)
    assert [(each.success, each.diverged, each.steps) for each in outcomes] == [(False, False, 3), (False, True, 1)]


@pytest.mark.parametrize(("mode", "received"), [("delta", [1, -1]), ("absolute", [2.5, -300])])
def test_a_world_gets_targets_as_they_are(mode, received):
    with ScriptedConfig(mode=mode).open() as env:
        env.reset([0], [env.spec.episode(0, "val", 0)])
        step = env.step([0], np.array([[[2.5, -300]]]))
    assert step.observation.state["point"].tolist() == step.actions[0].tolist() == [received]


def test_a_name_that_two_tasks_share_chooses_neither():
    with pytest.raises(InputError, match=r"2 tasks of .* named 'go'.*sim.tasks=\[0,1\]"):
        ScriptedConfig(tasks="go").spec()
    assert [task.index for task in replace(ScriptedConfig(), tasks=1).spec().tasks] == [1]


def test_a_deadline_that_no_worker_would_keep_is_refused():
    with pytest.raises(InputError, match=r"sim\.timeout_s.*sim\.workers"):
        vla_rl.conform("sim._target_=tests.toy_sims.LineConfig", "sim.workers=0", "sim.timeout_s=2")
