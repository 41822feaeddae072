"""Bringing a client's frames, of any size, to what the policy's camera gave in training."""

from __future__ import annotations

import numpy as np
from PIL import Image

Size = tuple[int, int]  # height, width


def without_bars(frames: np.ndarray, camera: Size) -> np.ndarray:
    """`[T, H, W, 3]` without the black bars that openpi's `resize_with_pad` puts around a picture of that camera."""
    rows, columns = _place(camera, frames.shape[1:3])
    bars = np.ones(frames.shape[1:3], bool)
    # A pixel of slack, since the client rounds down from its own camera's size.
    bars[max(rows.start - 1, 0) : rows.stop + 1, max(columns.start - 1, 0) : columns.stop + 1] = False
    return frames[:, rows, columns] if bars.any() and not frames[:, bars].any() else frames


def same_shape(first: Size, second: Size) -> bool:
    """Whether their sides have one ratio, but for rounding."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def resized(frames: np.ndarray, camera: Size) -> np.ndarray:
    """`[T, H, W, 3]` at the camera's size, neither stretched nor cut. Another shape gets black bars, as in openpi."""
    size = frames.shape[1:3]
    if size == camera:
        return frames
    rows, columns = _place(camera if same_shape(size, camera) else size, camera)
    fitted = np.zeros((len(frames), *camera, 3), np.uint8)
    for frame, inner in zip(frames, fitted[:, rows, columns], strict=True):
        inner[:] = Image.fromarray(frame).resize(inner.shape[1::-1], Image.Resampling.BILINEAR)
    return fitted


def _place(picture: Size, frame: Size) -> tuple[slice, slice]:
    """The rows and columns that `picture` covers when it is scaled to fit the middle of `frame`."""
    height = max(min(frame[0], picture[0] * frame[1] // picture[1]), 1)
    width = max(min(frame[1], picture[1] * frame[0] // picture[0]), 1)
    top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
    return slice(top, top + height), slice(left, left + width)
