import math

import pytest
import torch

from tests.toy_heads import ALPHA_BARS, GaussianDiffusion, schedule
from tests.toys import nowhere, rngs
from vla_rl.contracts import InputError
from vla_rl.sampling.diffusion import DiffusionSamplerConfig, transition

EVERY_LEVEL = tuple(range(19, -1, -1))


@pytest.mark.parametrize("level", [19, 7, 1])
def test_ddim_with_eta_one_on_consecutive_levels_is_ddpm(level):
    x, noise = torch.randn(2, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    here, there = ALPHA_BARS[level], ALPHA_BARS[level - 1]
    beta = 1 - here / there
    mean, std = transition(schedule(EVERY_LEVEL), 19 - level, x, noise, eta=1.0)
    # Ho et al., 2020, equations 7 and 11.
    torch.testing.assert_close(mean, (x - beta / math.sqrt(1 - here) * noise) / math.sqrt(1 - beta))
    assert std**2 == pytest.approx((1 - there) / (1 - here) * beta)


@pytest.mark.parametrize("solver", ["ddim", "ddpm"])
def test_the_three_kinds_of_prediction_give_the_same_actions(solver):
    policies = (GaussianDiffusion(solver=solver, prediction=kind) for kind in ("epsilon", "sample", "v_prediction"))
    first, *others = (DiffusionSamplerConfig().build(policy).act(nowhere(2000), rngs(2000)) for policy in policies)
    assert first.mean().item() == pytest.approx(0.3, abs=0.015)
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-4, rtol=0)


def test_the_floor_holds_where_the_schedule_has_less_noise_and_anneals():
    sampler = DiffusionSamplerConfig(noise=0.3, final_noise=0.1).build(GaussianDiffusion())
    sample = sampler.explore(nowhere(2), rngs(2), progress=0.5)
    stds = (sampler.score(nowhere(2), sample.trace).entropy[0, :, 0, 0] - 0.5 * math.log(2 * math.pi * math.e)).exp()
    here, there = ALPHA_BARS[19], ALPHA_BARS[14]
    assert stds[[0, -1]].tolist() == pytest.approx([math.sqrt((1 - there) / (1 - here) * (1 - here / there)), 0.2])


def test_only_the_last_steps_are_scored_if_asked():
    whole, last = (DiffusionSamplerConfig(tuned_steps=steps).build(GaussianDiffusion()) for steps in (None, 1))
    expected, sample = whole.explore(nowhere(3), rngs(3), 0.0), last.explore(nowhere(3), rngs(3), 0.0)
    assert torch.equal(sample.actions, expected.actions)
    assert torch.equal(last.score(nowhere(3), sample.trace).log_probs, expected.log_probs[:, 3:])
    with pytest.raises(InputError, match="at most the 4 steps"):
        DiffusionSamplerConfig(tuned_steps=5).build(GaussianDiffusion())


def test_noise_is_bounded_and_a_coordinate_that_became_very_unlikely_gives_no_gradient():
    sampler = DiffusionSamplerConfig(noise=0.1, tuned_steps=1).build(GaussianDiffusion())
    sample = sampler.explore(nowhere(3000), rngs(3000), 0.0)
    assert sample.log_probs.min().item() == pytest.approx(-4.5 - math.log(0.1 * math.sqrt(2 * math.pi)), abs=1e-3)
    sampler.policy.mean.data += 10
    log_probs = sampler.score(nowhere(3000), sample.trace).log_probs
    log_probs.sum().backward()
    assert (log_probs == -5).all() and not sampler.policy.mean.grad.any()
