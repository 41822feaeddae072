"""OpenVLA's action bins, and its form of a two-state gripper: an opening, from 0 (closed) to 1 (open)."""

from collections.abc import Mapping

import torch
from torch import Tensor

Grippers = Mapping[int, tuple[float, float]]
"""The values that open and close each, by coordinate."""


def to_bins(actions: Tensor, bins: int) -> Tensor:
    """The last of `bins` even edges on [-1, 1] that each action reaches."""
    edges = torch.linspace(-1, 1, bins, dtype=torch.float64, device=actions.device)
    return torch.bucketize(actions.double().clamp(-1, 1).contiguous(), edges, right=True) - 1


def from_bins(tokens: Tensor, bins: int) -> Tensor:
    """The middle between a token's edge and the next. The last edge has no next, and shares the middle before it."""
    return (2 * tokens.clamp(max=bins - 2) + 1).float() / (bins - 1) - 1


def opening_to_env(actions: Tensor, grippers: Grippers) -> Tensor:
    commands = actions.clone()
    for index, (opens, closes) in grippers.items():
        commands[..., index] = torch.where(actions[..., index] > 0.5, opens, closes)
    return commands


def opening_from_env(actions: Tensor, grippers: Grippers) -> Tensor:
    openings = actions.clone()
    for index, (opens, closes) in grippers.items():
        openings[..., index] = ((actions[..., index] - closes) / (opens - closes)).clamp(0, 1)
    return openings
