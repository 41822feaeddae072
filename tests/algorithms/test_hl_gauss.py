import pytest
import torch

from vla_rl.algorithms.losses import HLGauss


def test_a_target_at_a_bins_centre_puts_half_its_mass_there():
    # 2·Φ(0.5 / 0.75) − 1. A kernel too wide by √2 gives 0.363.
    assert HLGauss(0, 1).probabilities(torch.tensor(0.5))[25].item() == pytest.approx(0.495, abs=1e-3)


def test_targets_decode_to_themselves_up_to_the_edges_and_are_clamped_beyond():
    histogram = HLGauss(-2, 3)
    decoded = histogram.decode(histogram.probabilities(torch.tensor([-2, 0.123, 3, 50])).log())
    assert decoded.tolist() == pytest.approx([-2, 0.123, 3, 3], abs=1e-3)


def test_fitting_wins_and_losses_gives_their_mean():
    histogram, logits = HLGauss(0, 1), torch.zeros(51, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.3)
    for _ in range(300):
        optimizer.zero_grad()
        histogram.loss(logits, torch.tensor([0.0, 0.0, 0.0, 1.0])).mean().backward()
        optimizer.step()
    assert histogram.decode(logits).item() == pytest.approx(0.25, abs=0.005)
