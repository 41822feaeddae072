"""Every algorithm learns through every sampler, with the settings that its config file brings."""

import pytest
import torch

from tests import toy_algorithms
from tests.toy_algorithms import flat_state
from tests.toy_heads import SAMPLERS, Scaled
from tests.toy_sims import LineConfig
from vla_rl.algorithms.base import unflatten_state
from vla_rl.config.settings import load_settings
from vla_rl.sampling import FlowSDEConfig
from vla_rl.training.loop import run_iteration
from vla_rl.training.settings import TrainSettings

SMALL = ("algo.episodes=48", "algo.learning_rate=0.01")
CASES = [
    ("flow_noise", "algo=ppo algo.critic_warmup=0 algo.ratio=chunk algo.entropy_weight=0.005"),
    ("diffusion", "algo=dppo algo.critic_warmup=0 algo.clip=0.1 algo.first_step_clip=0.03"),
    ("tokens", "algo=ppo algo.critic_warmup=0 algo.ratio=token"),
    ("gaussian", "algo=ppo algo.critic_warmup=0 algo.ratio=action algo.curriculum=frontier"),
    *((sampler, "algo=grpo algo.clip_high=0.4") for sampler in SAMPLERS),
]


def build(sampler, arguments):
    return toy_algorithms.build(load_settings(TrainSettings, [*SMALL, *arguments.split()]).algo, sampler)


def successes(algorithm, numbers):
    with LineConfig(slots=48).open() as env:
        played = [run_iteration(algorithm, env, number).outcomes for number in numbers]
    return [sum(outcome.success for outcome in outcomes) / len(outcomes) for outcomes in played]


@pytest.mark.parametrize(("sampler", "arguments"), CASES)
def test_it_learns(sampler, arguments):
    history = successes(build(SAMPLERS[sampler](0.25), arguments), range(12))
    assert history[0] < 0.3 and history[-1] > 0.8


@pytest.mark.parametrize(("sampler", "arguments"), [CASES[0], CASES[3], CASES[5]])
def test_the_state_is_all_that_resuming_needs(sampler, arguments):
    straight, first, second = (build(SAMPLERS[sampler](0.25), arguments) for _ in range(3))
    expected = successes(straight, range(4))
    found = successes(first, range(2))
    second.policy.load_state_dict(first.policy.state_dict())
    second.load_state_dict(unflatten_state({name: each.detach().clone() for name, each in flat_state(first).items()}))
    assert found + successes(second, range(2, 4)) == expected
    assert all(map(torch.equal, second.sampler.trainable().values(), straight.sampler.trainable().values()))


def test_gradients_reach_a_trained_backbone_through_kept_inputs():
    algorithm = build(FlowSDEConfig().build(Scaled(0.5)), "algo.critic_warmup=0")
    successes(algorithm, range(2))
    assert algorithm.policy.gain.item() != pytest.approx(0.2, abs=1e-3)
