import math
from dataclasses import replace

import pytest
import torch

from tests.toy_algorithms import build, flat_state
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.algorithms.ppo import PPOConfig
from vla_rl.contracts import RunError
from vla_rl.rollout.play import noop
from vla_rl.sampling.flow import FlowSDEConfig
from vla_rl.training.loop import run_iteration


def make(stochastic="all", policy=None, **settings):
    defaults = {"episodes": 48, "critic_warmup": 0, "learning_rate": 0.01, "final_learning_rate_scale": 1.0}
    sampler = FlowSDEConfig(stochastic=stochastic, noise=0.5).build(policy or GaussianFlow(mean=0.2))
    return build(PPOConfig(**defaults | settings), sampler)


def iterate(ppo, count, **line):
    with LineConfig(slots=48, **line).open() as env:
        ppo.prepare(env)
        ppo.policy.encoded = 0
        return [run_iteration(ppo, env, number) for number in range(count)]


def rollout_of(ppo, **line):
    with LineConfig(slots=48, **line).open() as env:
        ppo.needs_final_features = True
        return ppo.collect(env, 0, noop).data


def success(iteration):
    return sum(outcome.success for outcome in iteration.outcomes) / len(iteration.outcomes)


@pytest.mark.parametrize(
    "settings",
    [
        {"stochastic": "all", "ratio": "denoising_step"},
        {"stochastic": "one", "ratio": "chunk"},
        {"stochastic": "one", "ratio": "action", "timeout": "bootstrap"},
        {"value_head": "hl_gauss"},
        {"host_cache_gib": 4 * 40 / 2**30},
    ],
)
def test_ppo_learns(settings):
    history = iterate(make(**settings), 14)
    assert success(history[0]) < 0.25 and success(history[-1]) > 0.85


def test_warm_up_trains_the_critic_and_leaves_the_policy_exactly_as_it_is():
    ppo = make(critic_warmup=2)
    history = iterate(ppo, 2)
    assert torch.equal(ppo.policy.mean, GaussianFlow(mean=0.2).mean) and "kl" not in history[1].metrics
    assert not torch.equal(ppo.critic.value.weight, make().critic.value.weight)


def test_the_frozen_context_is_computed_once_per_chunk():
    ppo = make(start_kl_weight=0.1)
    (iteration,) = iterate(ppo, 1)
    assert ppo.policy.encoded == sum(math.ceil(outcome.steps / 2) for outcome in iteration.outcomes)


@pytest.mark.parametrize("ratio", ["action", "denoising_step"])
def test_accumulating_micro_batches_gives_the_same_update(ratio):
    whole, split = (make(micro_batch=size, ratio=ratio, start_kl_weight=0.1) for size in (1024, 5))
    expected, found = (iterate(ppo, 1, max_steps=5, goal=1.5)[0].metrics for ppo in (whole, split))
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    torch.testing.assert_close(split.policy.mean[:2, :2], whole.policy.mean[:2, :2], atol=1e-4, rtol=0)


def test_a_large_kl_ends_the_update_early():
    free, held = (iterate(make(epochs=4, learning_rate=0.1, target_kl=limit), 1)[0].metrics for limit in (None, 0.01))
    assert free["policy_steps"] == 16 and 1 <= held["policy_steps"] < 4


def test_the_kl_penalty_keeps_the_policy_near_its_start():
    free, held = make(), make(start_kl_weight=20.0)
    for ppo in (free, held):
        iterate(ppo, 6)
    moved = [(ppo.policy.mean[:2, 0] - 0.2).abs().mean().item() for ppo in (free, held)]
    assert 0 < moved[1] < 0.3 * moved[0]


@pytest.mark.parametrize("timeout", ["terminal", "bootstrap"])
def test_a_timeout_is_final_only_for_a_critic_that_sees_the_clock(timeout):
    ppo = make(timeout=timeout, gamma=0.9)
    ppo.critic = lambda features, clock: features[:, 0] + clock
    chunks = rollout_of(ppo, goal=100.0).chunks
    x, final_x = chunks.features[chunks.truncated, 0], chunks.final_features[chunks.truncated, 0]
    expected = -(x + 1 / 3) if timeout == "terminal" else 0.9 * (final_x + 1) - (x + 1)
    torch.testing.assert_close(
        ppo._estimate(chunks, chunks.reward, torch.zeros_like(chunks.truncated))[1][chunks.truncated], expected
    )


@pytest.mark.parametrize(("number", "rate", "noise"), [(0, 0.01, 0.7), (5, 0.0055, 0.5), (30, 0.001, 0.3)])
def test_the_rate_and_the_noise_anneal_and_then_stay(number, rate, noise, monkeypatch):
    ppo, seen = make(anneal_iterations=10, final_learning_rate_scale=0.1), []
    ppo.sampler.config = FlowSDEConfig(noise=0.7, final_noise=0.3)
    update = ppo.update
    monkeypatch.setattr(ppo, "update", lambda rollout, *rest: seen.append(rollout) or update(rollout, *rest))
    with LineConfig().open() as env:
        assert run_iteration(ppo, env, number).metrics["learning_rate"] == pytest.approx(rate)
    assert seen[0].chunks.trace.noise[0].item() == pytest.approx(noise)


def test_a_small_likelihood_gap_is_logged_and_removed_by_rescoring():
    clean, shifted = make(), make()
    rollout = rollout_of(clean)
    off = replace(rollout, chunks=replace(rollout.chunks, log_probs=rollout.chunks.log_probs + 0.005))
    assert clean.update(rollout, 0)["likelihood_gap"] < 1e-5
    assert shifted.update(off, 0)["likelihood_gap"] == pytest.approx(0.005, abs=1e-5)
    assert torch.equal(shifted.policy.mean, clean.policy.mean)


def test_a_large_likelihood_gap_stops_the_run_but_16_bit_policies_get_more_room():
    rounding = GaussianFlow(wobble=0.05)
    with pytest.raises(RunError, match="nats per coordinate"):
        iterate(make(policy=rounding), 1)
    assert torch.equal(rounding.mean, GaussianFlow().mean)
    rounding.reduced_precision = True
    assert iterate(make(policy=rounding), 1)[0].metrics["likelihood_gap"] > 0.01
    rounding.wobble = 1.0
    with pytest.raises(RunError, match="nats per coordinate"):
        iterate(make(policy=rounding), 1)


def test_a_non_finite_reward_reaches_no_weight():
    ppo = make()
    rollout = rollout_of(ppo)
    rollout.chunks.reward[7] = math.nan
    with pytest.raises(RunError, match="NaN or infinite"):
        ppo.update(rollout, 0)
    assert torch.equal(ppo.policy.mean, GaussianFlow(mean=0.2).mean)
    assert all(tensor.isfinite().all() for tensor in flat_state(ppo).values())


@pytest.mark.parametrize(("loss", "gradient"), [(math.nan, 1.0), (math.inf, 1.0), (1.0, math.inf), (1.0, math.nan)])
def test_the_optimiser_skips_a_non_finite_step_and_then_goes_on(loss, gradient):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = GuardedAdam({"weight": weight}, max_grad_norm=1.0, weight_decay=0.0)
    weight.grad = torch.tensor([gradient, 1.0])
    assert optimizer.step(loss, 0.1) is None and weight.tolist() == [1, 1] and not optimizer.state_dict()
    weight.grad = torch.tensor([3.0, -4.0])
    assert optimizer.step(1.0, 0.1) == 5 and weight.tolist() == pytest.approx([0.9, 1.1])
