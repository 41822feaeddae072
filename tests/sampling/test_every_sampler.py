import pytest
import torch

from tests.toy_heads import SAMPLERS, Bins, Constant, GaussianDiffusion
from tests.toys import GaussianFlow, nowhere, rngs
from vla_rl.contracts import InputError
from vla_rl.sampling import DiffusionSamplerConfig, FlowNoiseConfig, FlowSDEConfig, GaussianConfig, TokensConfig


@pytest.fixture(params=SAMPLERS)
def sampler(request):
    return SAMPLERS[request.param](0.3)


def test_unchanged_weights_give_ratio_one_in_any_batch(sampler):
    sample = sampler.explore(nowhere(16), rngs(16), 0.0)
    assert sample.log_probs.dtype == torch.float32 and sample.log_probs.shape[2:] == (2, 2)
    for rows in (slice(0, 16), slice(3, 4), torch.tensor([9, 2, 5])):
        scores = sampler.score(nowhere(16)[rows], sample.trace[rows])
        torch.testing.assert_close(scores.log_probs, sample.log_probs[rows], atol=1e-5, rtol=0)


def test_a_row_does_not_depend_on_its_batch(sampler):
    for draw in (sampler.act, lambda *arguments: sampler.explore(*arguments, 0.0).actions):
        assert torch.equal(draw(nowhere(1), rngs(8)[5:6])[0], draw(nowhere(8), rngs(8))[5])


def test_the_likelihood_is_that_of_what_was_sampled(sampler):
    # Only then is the mean of -log p the entropy, and the mean ratio to other weights 1.
    sample = sampler.explore(nowhere(4000), rngs(4000), 0.0)
    entropy = sampler.score(nowhere(4000), sample.trace).entropy
    assert -sample.log_probs.mean().item() == pytest.approx(entropy.mean().item(), abs=0.02)
    with torch.no_grad():
        sampler.policy.mean += 0.08
        log_ratio = (sampler.score(nowhere(4000), sample.trace).log_probs - sample.log_probs).sum(dim=(1, 2, 3))
    assert log_ratio.std() > 0.1 and log_ratio.exp().mean().item() == pytest.approx(1, abs=0.025)


def test_only_the_executed_actions_count_when_the_horizon_starts_in_the_past(sampler):
    sampler.policy.lead = 1
    sampler.score(nowhere(4), sampler.explore(nowhere(4), rngs(4), 0.0).trace).log_probs.sum().backward()
    assert (sampler.policy.mean.grad != 0).tolist() == [[False] * 3, [True, True, False], [True, True, False]]


@pytest.mark.parametrize(
    ("config", "policy", "choices"),
    [
        (TokensConfig(), GaussianFlow(), "sampler=flow_sde or sampler=flow_noise"),
        (FlowSDEConfig(), GaussianDiffusion(), "sampler=diffusion"),
        (FlowNoiseConfig(), Constant(), "sampler=gaussian"),
        (DiffusionSamplerConfig(), Bins(), "sampler=tokens"),
        (GaussianConfig(), Bins(), "sampler=tokens"),
    ],
)
def test_an_invalid_pair_is_refused_with_the_valid_choices(config, policy, choices):
    with pytest.raises(InputError, match=f"Use {choices}"):
        config.build(policy)
