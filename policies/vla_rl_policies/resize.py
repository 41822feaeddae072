"""Resizing frames on any device, to the very bytes that Pillow's bilinear filter gives."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_BITS = 22  # Pillow's weights are fixed-point numbers with so many bits after the point


def resize_like_pillow(frames: Tensor, height: int, width: int) -> Tensor:
    """uint8 `[B, H, W, 3]` at another size. Unlike PyTorch's, the kernel widens as the frame shrinks."""
    for axis, size in ((2, width), (1, height)):  # Pillow rounds to bytes after each, so the order matters
        if frames.shape[axis] != size:
            frames = _resize_axis(frames, axis, size)
    return frames


def _resize_axis(frames: Tensor, axis: int, size: int) -> Tensor:
    lines = frames.movedim(axis, 0).contiguous()
    sources, weights = _taps(len(lines), size, frames.device)
    total = torch.full((size, *lines.shape[1:]), 1 << (_BITS - 1), dtype=torch.int32, device=frames.device)
    for source, weight in zip(sources, weights, strict=True):
        total.addcmul_(lines.index_select(0, source).int(), weight.view(-1, 1, 1, 1))
    return total.bitwise_right_shift_(_BITS).clamp_(0, 255).byte().movedim(0, axis)


@lru_cache(maxsize=32)
def _taps(old: int, new: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`[taps, new]`: the lines that each new one is made of, and their weights."""
    stretch = max(old / new, 1.0)
    centres = (np.arange(new) + 0.5) * (old / new)
    first = np.maximum((centres - stretch + 0.5).astype(int), 0)
    beyond = np.minimum((centres + stretch + 0.5).astype(int), old)
    sources = first + np.arange((beyond - first).max())[:, None]
    distances = np.abs(sources - centres + 0.5) / stretch
    weights = np.where((sources < beyond) & (distances < 1), 1 - distances, 0.0)
    weights = weights / weights.sum(axis=0) * 2**_BITS
    rounded = (weights + np.copysign(0.5, weights)).astype(np.int32)
    return torch.from_numpy(np.minimum(sources, old - 1)).to(device), torch.from_numpy(rounded).to(device)
