import pytest
import torch
from scipy.stats import norm

from tests.toys import GaussianFlow, nowhere, rngs
from vla_rl.sampling.flow import FlowNoiseConfig, FlowSDEConfig, bounded_std


def test_the_deviation_starts_at_the_geometric_mean_of_its_bounds_and_stays_within_them():
    assert bounded_std(torch.tensor([-50.0, 0.0, 50.0]), 0.08, 0.18).tolist() == pytest.approx([0.08, 0.12, 0.18])


def test_each_step_is_a_gaussian_around_the_euler_step_on_the_policys_own_grid():
    policy = GaussianFlow()
    sample = FlowNoiseConfig(0.08, 0.18).build(policy).explore(nowhere(5), rngs(5), 0.0)
    for step, time in enumerate((1.0, 0.75, 0.5, 0.25)):
        x, after = sample.trace.x[:, step], sample.trace.x[:, step + 1]
        mean = (x - policy(None, x, torch.full((5,), time)) / 4).detach()
        expected = norm.logpdf(after[:, :2, :2], loc=mean[:, :2, :2], scale=0.12)
        assert sample.log_probs[:, step].numpy() == pytest.approx(expected, abs=1e-4)
        assert torch.equal(after[:, 2], mean[:, 2]), "what is not scored gets no noise"


def test_the_noise_is_learned_but_is_no_part_of_the_deployed_policy():
    sampler = FlowNoiseConfig().build(GaussianFlow())
    sampler.score(nowhere(4), sampler.explore(nowhere(4), rngs(4), 0.0).trace).entropy.sum().backward()
    assert sampler.trainable()["sampler.4.bias"].grad.min() > 0
    assert list(sampler.policy.trainable()) == ["mean"]
    assert torch.equal(sampler.act(nowhere(4), rngs(4)), FlowSDEConfig().build(GaussianFlow()).act(nowhere(4), rngs(4)))
