import pytest
import torch

from vla_rl.algorithms.losses import gae, standardise

TERMINATED, TRUNCATED = [0.21712, 0.246, 0.3], [0.590368, 0.7644, 1.02]


def advantages(*endings):
    """Three-chunk episodes end to end, each with its (terminated, truncated)."""
    flags = torch.tensor([flag for ending in endings for flag in ((False, False), (False, False), ending)])
    rewards, values = torch.tensor([0.0, 0, 1] * len(endings)), torch.tensor([0.5, 0.6, 0.7] * len(endings))
    return gae(rewards, values, torch.full_like(values, 0.8), flags[:, 0], flags[:, 1], 0.9, 0.8).tolist()


def test_termination_is_final_and_truncation_bootstraps():
    assert advantages((True, False)) == pytest.approx(TERMINATED, abs=1e-6)
    assert advantages((False, True)) == pytest.approx(TRUNCATED, abs=1e-6)


def test_termination_overrides_a_simultaneous_truncation():
    assert advantages((True, True)) == pytest.approx(TERMINATED, abs=1e-6)


def test_nothing_leaks_between_episodes():
    found = advantages((False, True), (True, False), (False, True))
    assert found == pytest.approx(TRUNCATED + TERMINATED + TRUNCATED, abs=1e-6)


def test_standardising_one_sample_or_equal_ones_gives_zeros():
    assert standardise(torch.tensor([3.0])).tolist() == [0]
    assert standardise(torch.zeros(3)).tolist() == [0, 0, 0]
    assert standardise(torch.tensor([1.0, 5.0])).tolist() == pytest.approx([-1, 1], abs=1e-5)
