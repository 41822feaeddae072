"""Pillow's bilinear resize, straight from a camera's bytes and several times as fast: the arm waits for it."""

from functools import lru_cache

import numpy as np
from numba import njit

Taps = tuple[np.ndarray, np.ndarray]
"""`first` and `weights`, along one axis: pixel `i` is the sum of `weights[i, k]` times given pixel `first[i] + k`."""


@lru_cache(64)
def taps(side: int, start: int, stop: int, wanted: int, scale: float, backwards: bool) -> Taps:
    """For `wanted` pixels, each `scale` times as wide, from the middle of `start:stop`. The filter is a triangle.

    `backwards` counts and reads from the far end of the `side`.
    """
    given, offset = stop - start, side - stop if backwards else start
    centres, reach = (given - 1) / 2 + scale * (np.arange(wanted) - (wanted - 1) / 2), max(scale, 1.0)
    centres, count = centres[::-1] if backwards else centres, min(int(np.ceil(2 * reach)), given)
    first = np.clip(np.floor(centres - reach) + 1, 0, given - count)
    weights = np.maximum(1 - np.abs(first[:, None] + np.arange(count) - centres[:, None]) / reach, 0)
    return offset + first.astype(np.int64), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@njit(cache=True, fastmath=True, nogil=True)
def resample(
    data: np.ndarray, step: int, depth: int, order: tuple[int, int, int], down: Taps, across: Taps
) -> np.ndarray:
    """`data` has rows of `step` bytes and pixels of `depth`, with red, green and blue at `order`. No bounds checks."""
    (tops, row_weights), (lefts, column_weights) = down, across
    picture = np.empty((len(tops), len(lefts), 3), np.uint8)
    left, count = lefts.min(), column_weights.shape[1]
    line = np.empty((lefts.max() + count - left) * depth, np.float32)
    red, green, blue = line[order[0] :], line[order[1] :], line[order[2] :]
    for y in range(len(tops)):
        line[:] = 0.5  # so that truncation rounds
        for tap in range(row_weights.shape[1]):
            row, weight = data[(tops[y] + tap) * step + left * depth :], row_weights[y, tap]
            for index in range(len(line)):
                line[index] += weight * np.float32(row[index])
        for x in range(len(lefts)):
            r = g = b = np.float32(0)
            for tap in range(count):
                at = np.uint64((lefts[x] - left + tap) * depth)  # a signed index is tested for being negative
                weight = column_weights[x, tap]
                r, g, b = r + weight * red[at], g + weight * green[at], b + weight * blue[at]
            picture[y, x, 0], picture[y, x, 1], picture[y, x, 2] = r, g, b
    return picture
