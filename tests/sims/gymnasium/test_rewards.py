import gymnasium as gym
import numpy as np
import pytest

import vla_rl
from tests.sims.gymnasium.user_envs import Reach
from vla_rl.contracts import Episode, InputError
from vla_rl_sims.gymnasium import GymnasiumConfig

MODULE = "tests.sims.gymnasium.user_envs"
KINDS = {
    "single": {},
    **{
        mode: {"vector": True, "kwargs": {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}}
        for mode in ("NextStep", "SameStep", "Disabled")
    },
}


def config(suite, **settings):
    return GymnasiumConfig(**{"suite": suite, "instruction": "go", "slots": 2, "workers": 0, **settings})


def own_rewards(env, episode, actions):
    """What `env` itself returns for `actions` `[T, D]`, with zeros after its end."""
    rewards = np.zeros(len(actions))
    env.reset(seed=episode.start_seed % 2**31)
    for time, action in enumerate(actions):
        _, rewards[time], terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break
    return rewards


@pytest.mark.parametrize(
    "settings", [*KINDS.values(), pytest.param({"workers": 2}, marks=pytest.mark.slow)], ids=[*KINDS, "workers"]
)
def test_a_task_with_only_a_reward_gives_gymnasiums_numbers_and_never_succeeds(settings):
    actions = np.random.default_rng(0).uniform(-1, 1, (2, 8, 1)).astype(np.float32)
    with config("Pendulum-v1", max_steps=6, **settings).with_rewards().open() as env:
        assert "reports no success" in env.spec.caveats[0]
        for first in (0, 2):  # the second round follows an automatic reset
            episodes = [Episode("Pendulum-v1", 0, "train", first + slot) for slot in range(2)]
            env.reset([0, 1], episodes)
            steps = [env.step([0, 1], actions[:, :4]), env.step([0, 1], actions[:, 4:])]
            found = np.hstack([step.env_rewards for step in steps])
            for slot, episode in enumerate(episodes):
                expected = own_rewards(gym.make("Pendulum-v1", max_episode_steps=6), episode, 2 * actions[slot])
                assert found[slot] == pytest.approx(expected, rel=1e-5) and expected[:6].all()
            assert steps[1].truncated.all() and not steps[1].success.any()


@pytest.mark.parametrize("kind", KINDS)
def test_an_episode_that_ends_within_a_chunk_keeps_its_last_reward_and_gets_no_more(kind):
    actions = np.zeros((2, 14, 3), np.float32)
    actions[0, :, 0] = 1.0  # over the edge, while the other stays
    episodes = [Episode("UserReach-v0", 0, "train", index) for index in range(2)]
    with config(f"{MODULE}:UserReach-v0", **KINDS[kind]).with_rewards().open() as env:
        assert env.spec.protocol["success"] == "success"
        env.reset([0, 1], episodes)
        step = env.step([0, 1], actions)
    assert step.steps[0] < step.steps[1] == 14
    for slot, episode in enumerate(episodes):
        assert step.env_rewards[slot] == pytest.approx(own_rewards(Reach(), episode, actions[slot] / 10), rel=1e-5)


def test_a_task_without_success_is_refused_unless_its_reward_is_asked_for():
    with pytest.raises(InputError, match=r"no success or is_success.*reward=env"):
        config("Pendulum-v1").spec()
    with pytest.raises(InputError, match="gave no solved"):
        config("Pendulum-v1", success="solved").with_rewards().spec()


def test_a_task_without_success_can_be_checked():
    sim = "sim=gymnasium", "sim.suite=Pendulum-v1", "sim.instruction=go", "sim.max_steps=20", "sim.workers=0"
    assert vla_rl.conform(*sim, "sim.needs_success=false")["seeding"] == "passed"
