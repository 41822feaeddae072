"""Advantage estimates."""

import torch
from torch import Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Generalised advantages `[N]` of whole episodes laid end to end, discounted once per row.

    A truncated episode is continued by `final_values`, the value of its true last observation. Termination
    is worth nothing further, and wins over a truncation in the same row.
    """
    done = terminated | truncated
    next_values = torch.where(done, final_values, values.roll(-1))
    deltas = rewards + gamma * next_values.masked_fill(terminated, 0.0) - values
    advantages, following = [], 0.0
    for delta, last in zip(reversed(deltas.tolist()), reversed(done.tolist()), strict=True):
        following = delta if last else delta + gamma * lam * following
        advantages.append(following)
    return torch.tensor(advantages[::-1], dtype=values.dtype, device=values.device)


def group_advantages(returns: Tensor) -> Tensor:
    """Each of the `returns` `[groups, G]` against the others of its group (Shao et al., 2024)."""
    return (returns - returns.mean(dim=1, keepdim=True)) / (returns.std(dim=1, keepdim=True) + 1e-6)


def standardise(advantages: Tensor, among: Tensor | None = None) -> Tensor:
    """Zero mean and unit variance, `among` all that they are a part of. One sample, or equal ones, give zeros."""
    among = advantages if among is None else among
    return (advantages - among.mean()) / (among.std(correction=0) + 1e-6)
