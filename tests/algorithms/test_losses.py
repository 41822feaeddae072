import math

import pytest
import torch

from vla_rl.algorithms import losses


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual_clip", "loss", "gradient"),
    [
        (10, -1, 3.0, 3, 0),
        (10, -1, None, 10, 10),
        (2, -1, 3.0, 2, 2),
        (0.5, -1, 3.0, 0.8, 0),
        (10, 1, 3.0, -1.2, 0),
        (0.5, 1, 3.0, -0.5, -0.5),
        (1e300, -1, 3.0, 3, 0),
    ],
)
def test_the_clipped_loss_and_its_gradient(ratio, advantage, dual_clip, loss, gradient):
    log_ratio = torch.tensor(math.log(ratio), requires_grad=True)
    clip = torch.tensor(0.2)
    found = losses.clipped_policy_loss(log_ratio, torch.tensor(float(advantage)), clip, clip, dual_clip)
    found.backward()
    assert (found.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)


@pytest.mark.parametrize(
    ("level", "sums", "mask"),
    [
        ("chunk", [66], [True]),
        ("action", [14, 22, 30], [True, True, False]),
        ("token", [6, 8, 10, 12, 14, 16], [True] * 4 + [False] * 2),
        ("denoising_step", [15, 51], [True] * 2),
    ],
)
def test_each_ratio_level_sums_its_own_coordinates(level, sums, mask):
    values = torch.arange(12.0).view(1, 2, 3, 2)
    assert losses.sum_per_ratio(values, level).tolist() == [sums]
    assert losses.ratio_mask(values, torch.tensor([2]), level).tolist() == [mask]


def test_clip_higher_lets_a_good_action_grow_further():
    log_ratio, below, above = torch.tensor([1.25, 1.3, 0.75]).log(), torch.tensor(0.2), torch.tensor(0.28)
    found = losses.clipped_policy_loss(log_ratio, torch.tensor([1.0, 1.0, -1.0]), below, above, None)
    assert found.tolist() == pytest.approx([-1.25, -1.28, 0.8])


def test_dppo_discounts_and_clips_the_noisy_steps_most():
    assert losses.denoising_discounts(3, 0.9).tolist() == pytest.approx([0.81, 0.9, 1.0])
    middle = 0.001 + 0.009 * (math.exp(1.5) - 1) / (math.exp(3) - 1)
    assert losses.denoising_clips(3, 0.001, 0.01).tolist() == pytest.approx([0.001, middle, 0.01])
    assert losses.denoising_clips(1, 0.001, 0.01).tolist() == pytest.approx([0.01])


def test_length_normalisation_weighs_a_short_and_a_long_episode_alike():
    mask = torch.tensor([[True, False], [True, True], [True, True]])
    assert losses.episode_weights(mask, torch.tensor([0, 1, 1])).tolist() == [[1, 0], [0.25, 0.25], [0.25, 0.25]]


def test_an_all_masked_batch_gives_zero():
    assert losses.masked_share(torch.tensor([math.nan, 1.0]), torch.tensor([False, False]), 0).item() == 0


def test_the_kl_estimate_matches_two_gaussians():
    x = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    log_ratio = -0.5 * (x - 0.5) ** 2 + 0.5 * x**2
    assert losses.kl_estimate(log_ratio).mean().item() == pytest.approx(0.5**2 / 2, abs=0.003)


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    values, old, returns = torch.tensor([0.9, -0.5, 0.0]), torch.zeros(3), torch.tensor([1.0, 1.0, 30.0])
    assert losses.value_loss(values, old, returns, 0.2).tolist() == pytest.approx([0.32, 1.125, 250])
    assert losses.value_loss(values, old, returns, None)[0].item() == pytest.approx(0.005)
