from collections import Counter

import pytest
import torch

from tests import toy_algorithms
from tests.toy_heads import SAMPLERS
from tests.toy_sims import LineConfig
from vla_rl.algorithms import GRPOConfig
from vla_rl.algorithms.losses import group_advantages
from vla_rl.config.values import build
from vla_rl.contracts import InputError
from vla_rl.rollout.contexts import Capacity
from vla_rl.training.loop import run_iteration


def iterate(numbers=(0,), goal=2.5, capacity=None, **settings):
    grpo = toy_algorithms.build(
        GRPOConfig(**{"episodes": 48, "learning_rate": 0.01} | settings), SAMPLERS["gaussian"](0.25)
    )
    grpo.capacity = capacity
    with LineConfig(slots=64, goal=goal).open() as env:
        return grpo, [run_iteration(grpo, env, number) for number in numbers]


def test_advantages_compare_within_a_group_with_the_unbiased_deviation():
    found = group_advantages(torch.tensor([[1.0, 0, 0, 0], [5, 5, 5, 5]]))
    assert found.tolist() == [pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-4), [0, 0, 0, 0]]


def test_a_group_shares_its_start_state_and_nothing_else_does():
    _, iterations = iterate(numbers=(0, 1), goal=3.5)
    episodes = [outcome.episode for iteration in iterations for outcome in iteration.outcomes]
    assert len(episodes) > 96, "some groups were replaced"
    assert set(Counter(episode.start_seed for episode in episodes).values()) == {8}
    assert len({episode.noise_seed(0) for episode in episodes}) == len(episodes)


@pytest.mark.parametrize("curriculum", [None, "exponential"])
def test_a_group_that_is_left_out_is_replaced_by_one_of_any_task(curriculum):
    grpo = toy_algorithms.build(GRPOConfig(episodes=16, curriculum=curriculum), SAMPLERS["gaussian"](0.25))
    spec = LineConfig().spec()
    pairs = [zip(grpo.plan(spec, n)[::8], grpo.plan(spec, n, attempt=1)[::8], strict=True) for n in range(200)]
    same = [left_out.task == fresh.task for each in pairs for left_out, fresh in each]
    assert sum(same) / len(same) == pytest.approx(1 / 2, abs=0.08)


def test_a_group_survives_if_it_has_both_outcomes():
    _, (iteration,) = iterate(episodes=8 * 300, sampling_rounds=1, epochs=1)
    p = sum(outcome.success for outcome in iteration.outcomes) / 2400
    assert iteration.metrics["groups_kept"] / 300 == pytest.approx(1 - p**8 - (1 - p) ** 8, abs=0.06)


@pytest.mark.parametrize("capacity", [None, Capacity(10, 30)])
def test_replaced_groups_leave_nothing_behind(capacity, monkeypatch):
    seen = []
    monkeypatch.setattr("vla_rl.algorithms.grpo.GRPO.update", lambda self, rollout, _: seen.append(rollout) or {})
    iteration = iterate(numbers=(0, 1), goal=3.0, capacity=capacity, sampling_rounds=30)[1][-1]
    rollout = seen[-1]
    assert iteration.metrics["groups_played"] > iteration.metrics["groups_kept"] == 6
    wins = torch.tensor([float(outcome.success) for outcome in rollout.outcomes])
    assert wins.view(6, 8).std(dim=1).min() > 0
    assert rollout.episode.bincount(rollout.chunks.reward).tolist() == wins.tolist()
    assert rollout.episode.bincount(rollout.chunks.steps.float()).tolist() == [each.steps for each in rollout.outcomes]
    rollout.contexts.fill(rollout.rows)
    assert torch.equal(rollout.contexts.get(rollout.rows).x, rollout.chunks.features)


@pytest.mark.parametrize("goal", [100.0, -100.0])
def test_sampling_ends_when_every_group_fails_or_succeeds(goal):
    grpo, (iteration,) = iterate(goal=goal, sampling_rounds=4)
    assert iteration.metrics == {"groups_played": 24, "groups_kept": 0} and "learned nothing" in grpo.caveats()[0]
    assert (grpo.policy.mean == 0.25).all()


def test_identical_rewards_give_no_gradient():
    grpo, (iteration,) = iterate(goal=100.0, min_group_success=0.0)
    assert iteration.metrics["policy_steps"] == 12 and iteration.metrics["grad_norm"] == 0
    assert (grpo.policy.mean == 0.25).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"episodes": 12}, "a multiple of algo.group_size=8"),
        ({"group_size": 1}, "at least 2"),
        ({"group_size": 2, "max_group_success": 0.4}, "a group of 2 can lie between"),
    ],
)
def test_impossible_groups_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(GRPOConfig, settings, "algo.")
