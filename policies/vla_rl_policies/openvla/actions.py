"""OpenVLA's action bins, and its gripper coordinate: an opening, from 0 (closed) to 1 (open)."""

import torch
from torch import Tensor

from vla_rl.contracts import ActionSpec


def to_bins(actions: Tensor, bins: int) -> Tensor:
    """The last of `bins` even edges on [-1, 1] that each action reaches."""
    edges = torch.linspace(-1, 1, bins, dtype=torch.float64, device=actions.device)
    return torch.bucketize(actions.double().clamp(-1, 1).contiguous(), edges, right=True) - 1


def from_bins(tokens: Tensor, bins: int) -> Tensor:
    """The middle between a token's edge and the next. The last edge has no next, and shares the middle before it."""
    return (2 * tokens.clamp(max=bins - 2) + 1).float() / (bins - 1) - 1


def opening_to_env(actions: Tensor, spec: ActionSpec) -> Tensor:
    gripper = torch.where(actions[..., -1:] > 0.5, spec.gripper_open, spec.gripper_close)
    return torch.cat([actions[..., :-1], gripper.to(actions.dtype)], dim=-1)


def opening_from_env(actions: Tensor, spec: ActionSpec) -> Tensor:
    opening = (actions[..., -1:] - spec.gripper_close) / (spec.gripper_open - spec.gripper_close)
    return torch.cat([actions[..., :-1], opening.clamp(0, 1)], dim=-1)
