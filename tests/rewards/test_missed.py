"""To PPO, a success that the classifier missed is no failure."""

import pytest
import torch

from tests.rewards.made import beyond
from tests.toy_algorithms import build
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.algorithms.ppo import PPOConfig
from vla_rl.rewards.base import ClassifiedEnv
from vla_rl.sampling.flow import FlowSDEConfig
from vla_rl.training.loop import run_iteration


@pytest.mark.parametrize(("goal", "expected"), [(0.5, 0.9 * 0.8 - 0.8), (100.0, -0.8)], ids=["missed", "timeout"])
def test_the_last_advantage_keeps_the_value_unless_time_ran_out(monkeypatch, goal, expected):
    ppo = build(PPOConfig(episodes=8, gamma=0.9), FlowSDEConfig().build(GaussianFlow(mean=3.0)))
    ppo.critic, found = lambda features, clock: torch.full_like(clock, 0.8), []

    def note(rollout, values, returns, shuffler):
        found.extend((returns - values)[rollout.chunks.truncated].tolist())
        return {}

    monkeypatch.setattr(ppo, "_update_critic", note)
    with LineConfig(goal=goal).open() as env:
        run_iteration(ppo, ClassifiedEnv(env, beyond(1000)), 0)
    assert found == pytest.approx([expected] * 8)
