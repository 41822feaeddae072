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
    [("chunk", [66], [True]), ("action", [14, 22, 30], [True, True, False]), ("denoising_step", [15, 51], [True] * 2)],
)
def test_each_ratio_level_sums_its_own_coordinates(level, sums, mask):
    values = torch.arange(12.0).view(1, 2, 3, 2)
    assert losses.sum_per_ratio(values, level).tolist() == [sums]
    assert losses.ratio_mask(values, torch.tensor([2]), level).tolist() == [mask]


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
