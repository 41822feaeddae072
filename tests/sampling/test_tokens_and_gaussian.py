import numpy as np
import pytest
import torch
from scipy.stats import norm

from tests.toy_heads import Bins, Constant
from tests.toys import nowhere, rngs
from vla_rl.sampling import GaussianConfig, TokensConfig


@pytest.mark.parametrize("temperature", [0.5, 1.6])
def test_tokens_are_sampled_and_scored_at_the_same_temperature(temperature):
    weights = norm.pdf(np.linspace(-1, 1, 9), loc=0.3, scale=0.4 * temperature**0.5)
    expected = weights / weights.sum()
    sample = TokensConfig(temperature).build(Bins()).explore(nowhere(3000), rngs(3000), 0.0)
    tokens = sample.trace.tokens
    assert (tokens.flatten().bincount(minlength=9) / tokens.numel()).numpy() == pytest.approx(expected, abs=0.01)
    assert sample.log_probs[:, 0].exp().numpy() == pytest.approx(expected[tokens[:, :2, :2]], rel=1e-4)


def test_evaluation_takes_the_likeliest_token_unless_it_has_a_temperature():
    assert TokensConfig().build(Bins()).act(nowhere(20), rngs(20)).unique().tolist() == [0.25]
    assert len(TokensConfig(eval_temperature=1.0).build(Bins()).act(nowhere(20), rngs(20)).unique()) > 4


def test_a_regression_head_keeps_its_actions_and_explores_around_them():
    sampler = GaussianConfig(noise=0.2).build(Constant(0.3))
    assert torch.equal(sampler.act(nowhere(2), rngs(2)), torch.full((2, 3, 3), 0.3))
    sample = sampler.explore(nowhere(50), rngs(50), 0.0)
    assert sample.log_probs[:, 0].numpy() == pytest.approx(norm.logpdf(sample.actions[:, :2, :2], 0.3, 0.2), abs=1e-4)
