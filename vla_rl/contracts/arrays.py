"""The few operations on frames that must work for NumPy arrays and for tensors alike, without importing torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any
"""A NumPy array, or a tensor on the simulator's device."""


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def concatenate(parts: Sequence[Array]) -> Array:
    """Along the first axis, on the device of the parts."""
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else sys.modules["torch"].cat(list(parts))


def flipped(array: Array, axes: Sequence[int]) -> Array:
    """Reversed along `axes`, and contiguous."""
    if isinstance(array, np.ndarray):
        return contiguous(np.flip(array, tuple(axes)))
    return (array.flip(list(axes)) if axes else array).contiguous()


def contiguous(array: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray`, but fast for mirrored frames, and with no negative stride, which torch would refuse."""
    if array.flags.c_contiguous and min(array.strides, default=0) >= 0:
        return array
    if array.ndim < 2 or array.shape[-1] != 3 or array.strides[-2] >= 0:
        return array.copy()
    # NumPy would run its inner loop over one pixel's colours. Along a row it is five times as fast.
    copy = np.empty(array.shape, array.dtype)
    for colour in range(3):
        copy[..., colour] = array[..., colour]
    return copy
