from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from vla_rl.contracts import Episode, InputError
from vla_rl_sims.maniskill import ManiSkillConfig

pytestmark = [pytest.mark.maniskill, pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
USER = "tests.sims.maniskill.user_tasks"
EPISODE = Episode("any", 0, "train", 0)
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (1, 6, 7)).astype(np.float32)


def config(**settings):
    return ManiSkillConfig(device="cpu", workers=0, slots=1, image_size=32, instruction="go", **settings)


def play(sim):
    with sim.open() as env:
        env.reset([0], [EPISODE])
        return env.step([0], ACTIONS)


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"suite": "PickCube-v1"}, "normalized_dense"),
        ({"suite": "PushCube-v1", "reward_mode": "dense"}, "dense"),
        ({"suite": f"{USER}:UserUnnormalised-v0"}, "dense"),
    ],
)
def test_the_rewards_equal_maniskills_own(settings, mode):
    found = play(config(**settings).with_rewards()).env_rewards
    arguments = {"control_mode": "pd_ee_delta_pose", "sim_backend": "physx_cpu", "render_backend": "cpu"}
    with closing(gym.make(settings["suite"], reward_mode=mode, **arguments)) as own:
        own.reset(seed=EPISODE.start_seed % 2**32)
        expected = [float(own.step(action)[1]) for action in ACTIONS[0]]
    assert found[0].tolist() == expected and all(expected)


def test_no_reward_is_computed_unless_it_is_asked_for():
    assert play(config(suite=f"{USER}:UserReadsObs-v0")).env_rewards is None  # its reward would raise


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ("PlugCharger-v1", "has no dense reward.*sim.reward_mode to one that it has: sparse"),
        (f"{USER}:UserReadsObs-v0", "looks for 'extra'.*`obs` is empty"),
    ],
)
def test_a_reward_that_cannot_be_had_is_refused(suite, message):
    with pytest.raises(InputError, match=message):
        config(suite=suite).with_rewards().spec()
