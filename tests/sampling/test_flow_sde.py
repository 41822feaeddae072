import pytest
import torch
from scipy.stats import norm

from tests.toys import GaussianFlow, nowhere, rngs
from vla_rl.sampling.flow import FlowSDEConfig, transition


def test_step_deviations_follow_the_schedule():
    zeros = torch.zeros(4, 1, 1)
    _, std = transition(zeros, zeros, torch.arange(4), torch.full((4,), 0.5), steps=4)
    assert std.flatten().tolist() == pytest.approx([0.5, 0.4330, 0.25, 0.1443], abs=1e-4)


@pytest.mark.parametrize(("steps", "ode", "sde"), [(4, 0.3405, 0.4133), (100, 0.4926, 0.4986)])
def test_gaussian_data_comes_out_with_the_derived_moments(steps, ode, sde):
    # From the linear recursion for the variance. Without the drift correction the SDE gives 0.57 and 0.82.
    sampler = FlowSDEConfig(stochastic="all", noise=0.5).build(GaussianFlow(mean=1.0, spread=0.5, steps=steps))
    context = nowhere(6000)
    for actions, expected in (
        (sampler.act(context, rngs(6000)), ode),
        (sampler.explore(context, rngs(6000), 0.0).actions, sde),
    ):
        assert actions.mean().item() == pytest.approx(1.0, abs=0.007)
        assert actions.std().item() == pytest.approx(expected, abs=0.005)


def test_the_likelihood_is_the_gaussian_of_the_first_step():
    # At t = 1 the toy's velocity is x - m, and σ² = a²K = 1, so the mean is x - (x - m)/4 - x/8.
    sample = FlowSDEConfig(stochastic="all", noise=0.5).build(GaussianFlow(mean=1.0)).explore(nowhere(5), rngs(5), 0.0)
    x = sample.trace.x[:, 0, :2, :2]
    expected = norm.logpdf(sample.trace.x_next[:, 0], loc=0.625 * x + 0.25, scale=0.5)
    assert sample.log_probs.shape == (5, 4, 2, 2), "only executed actions and real coordinates count"
    assert sample.log_probs[:, 0].numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("stochastic", ["one", "all"])
def test_unchanged_weights_give_ratio_one_in_any_batch_and_after_annealing(stochastic):
    sampler = FlowSDEConfig(stochastic=stochastic, noise=0.7, final_noise=0.3).build(GaussianFlow())
    sample = sampler.explore(nowhere(16), rngs(16), progress=0.25)
    sampler.explore(nowhere(16), rngs(16), progress=1.0)
    assert sample.trace.noise.tolist() == pytest.approx([0.6] * 16)
    for rows in (slice(0, 16), slice(3, 4), torch.tensor([9, 2, 5])):
        scores = sampler.score(nowhere(16)[rows], sample.trace[rows]).log_probs
        torch.testing.assert_close(scores, sample.log_probs[rows], atol=1e-5, rtol=0)


def test_one_step_is_drawn_per_sample_and_the_others_follow_the_ode():
    policy = GaussianFlow()
    sample = FlowSDEConfig(stochastic="one").build(policy).explore(nowhere(400), rngs(400), 0.0)
    index = sample.trace.index[:, 0]
    assert index.bincount().min() > 70 and index.max() == 3
    x = sample.trace.x[:, 0].clone()
    x[:, :2, :2] = sample.trace.x_next[:, 0]
    for step in range(1, 4):
        euler = x - policy(None, x, torch.full((400,), 1 - step / 4)) / 4
        x = torch.where((step > index)[:, None, None], euler, x)
    torch.testing.assert_close(x[:, :2, :2], sample.actions[:, :2, :2])


def test_a_row_does_not_depend_on_its_batch():
    sampler = FlowSDEConfig(stochastic="one").build(GaussianFlow())
    together = sampler.explore(nowhere(8), rngs(8), 0.0).actions
    assert torch.equal(sampler.explore(nowhere(1), rngs(8)[5:6], 0.0).actions[0], together[5])
