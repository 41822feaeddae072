"""What a policy sees, and the few operations on frames that work for NumPy arrays and tensors alike."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any
"""A NumPy array, or a tensor on the simulator's device."""


@dataclass(frozen=True)
class Observation:
    """What a policy sees in B episodes.

    Attributes:
        images: upright, unmirrored uint8 RGB frames `[B, H, W, 3]` by camera role. They are NumPy arrays, or tensors on
            the device of a simulator that runs in this process.
        state: `[B, n]` by field.
        instructions: the task of each episode, in words.
        earlier: for a policy with a history, the observations before each of the preceding actions, oldest first. An
            episode's first observation stands in for the time before it. Environments leave this empty.
    """

    images: Mapping[str, Array]
    state: Mapping[str, np.ndarray]
    instructions: tuple[str, ...]
    earlier: tuple[Observation, ...] = ()

    def __len__(self) -> int:
        return len(self.instructions)

    def take(self, rows: Sequence[int]) -> Observation:
        index = list(rows)
        return Observation(
            {role: frames[index] for role, frames in self.images.items()},
            {name: values[index] for name, values in self.state.items()},
            tuple(self.instructions[row] for row in index),
            tuple(each.take(index) for each in self.earlier),
        )

    @staticmethod
    def concat(parts: Sequence[Observation]) -> Observation:
        return Observation(
            {role: concatenate([part.images[role] for part in parts]) for role in parts[0].images},
            {name: np.concatenate([part.state[name] for part in parts]) for name in parts[0].state},
            tuple(text for part in parts for text in part.instructions),
            tuple(Observation.concat(moment) for moment in zip(*(part.earlier for part in parts))),
        )

    def on_host(self) -> Observation:
        """Return this observation with its frames as NumPy arrays."""
        images = {role: to_numpy(frames) for role, frames in self.images.items()}
        return Observation(images, self.state, self.instructions, tuple(each.on_host() for each in self.earlier))

    @property
    def nbytes(self) -> int:
        arrays = (*self.images.values(), *self.state.values())
        return sum(array.nbytes for array in arrays) + sum(each.nbytes for each in self.earlier)


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def concatenate(parts: Sequence[Array]) -> Array:
    """Join `parts` along the first axis, on their device."""
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else sys.modules["torch"].cat(list(parts))


def flipped(array: Array, axes: Sequence[int]) -> Array:
    """Return `array` reversed along `axes`, in contiguous memory."""
    if isinstance(array, np.ndarray):
        return contiguous(np.flip(array, tuple(axes)))
    return (array.flip(list(axes)) if axes else array).contiguous()


def contiguous(array: np.ndarray) -> np.ndarray:
    """Like `np.ascontiguousarray`, but fast for mirrored frames, and never with a negative stride."""
    if array.flags.c_contiguous and min(array.strides, default=0) >= 0:
        return array
    if array.ndim < 2 or array.shape[-1] != 3 or array.strides[-2] >= 0:
        return array.copy()
    # NumPy would run its inner loop over one pixel's colours. Along a row it is five times as fast.
    copy = np.empty(array.shape, array.dtype)
    for colour in range(3):
        copy[..., colour] = array[..., colour]
    return copy
