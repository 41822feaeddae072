"""Actions of random sizes, units and grippers come back from `collect`, statistics, each family and `serve`."""

from contextlib import closing

import numpy as np
import pytest

import vla_rl
from tests.policies.robots import (
    CPU,
    ROWS,
    STARTS,
    PuppetConfig,
    assert_same_actions,
    families,
    random_script,
    saved,
    through_head,
)
from tests.serving.served import served
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy import Agent, Motion
from vla_rl.serving.client import Client

SEEDS = (0, 2, 5)


class Perfect(Agent):
    """A policy whose head meets its targets exactly. It answers with the whole demonstration."""

    def __init__(self, policy, demonstrated):
        super().__init__()
        self.policy, self.demonstrated = policy, demonstrated
        self.label, self.conventions, self.chunk = policy.label, policy.conventions, ROWS

    def save(self, folder):
        self.policy.save(folder)

    def act(self, observation, memories):
        self.targets, actions = through_head(self.policy, self.demonstrated, observation.take([0]))
        return np.stack([actions] * len(observation))


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    def collect(seed):
        sim = ("sim._target_=tests.policies.robots.PuppetConfig", f"sim.script={seed}", "sim.slots=1")
        path = vla_rl.collect(*sim, "data.episodes_per_task=1", f"data.path={tmp_path_factory.mktemp('data') / 'd'}")
        return read_demonstrations(DataConfig(path=str(path)), to_imitate=True)

    return {seed: collect(seed) for seed in SEEDS}


def test_the_seeds_cover_no_gripper_several_and_one_that_is_not_last():
    actions = [random_script(seed)[0] for seed in SEEDS]
    assert {min(len(each.grippers), 2) for each in actions} == {0, 1, 2}
    assert any(each.grippers and each.size - 1 not in each.grippers for each in actions)


@pytest.mark.parametrize("family", families())
def test_the_client_gets_what_the_expert_did(collected, family, tmp_path):
    for seed, data in collected.items():
        [episode], spec = data.episodes, PuppetConfig(script=seed).spec()
        shown = [Motion(episode.low_dim, episode.actions, data.conventions)]
        policy = STARTS[family]().load_for_sft(data.spec, CPU, shown)
        agent = Perfect(saved(policy, family, tmp_path / str(seed)).load(spec, CPU), episode.actions)
        message = {"images/scene": np.zeros((16, 16, 3), np.uint8), "state/joints": np.zeros(3), "prompt": "go"}
        with served(agent, spec, say=str) as url, closing(Client(url, 60)) as client:
            client.send(message)
            answer = client.receive()["actions"]
        assert np.abs(agent.targets).max() <= 5.1
        assert_same_actions(policy, answer, random_script(seed)[1])
