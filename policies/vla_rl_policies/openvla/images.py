"""Frames as OpenVLA's evaluation prepares them in TensorFlow: JPEG, Lanczos resize, centre crop."""

import io
from functools import cache

import numpy as np
from PIL import Image

_QUALITY = 95  # TensorFlow's default, which also halves the colour's resolution
_LOBES = 3


def prepare(frames: np.ndarray, size: int, jpeg: bool, crop: float) -> np.ndarray:
    """uint8 `[B, H, W, 3]` as uint8 `[B, 3, size, size]`. `crop` is the share of the area that is kept."""
    if jpeg:
        frames = np.stack([_through_jpeg(frame) for frame in frames])
    # NumPy multiplies plane by plane, so no pixel's rounding depends on the rest of the batch.
    planes = np.ascontiguousarray(frames.transpose(0, 3, 1, 2), np.float32)
    height, width = planes.shape[2:]
    if (height, width) != (size, size):
        planes = (_lanczos(height, size) @ planes @ _lanczos(width, size).T).round().clip(0, 255)
    if crop < 1:
        zoom = _zoom(size, crop**0.5)
        planes = zoom @ planes @ zoom.T * (255.5 / 255)  # TensorFlow scales [0, 1] by 255.5 and truncates
    return planes.astype(np.uint8)


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=_QUALITY, subsampling="4:2:0")
    return np.asarray(Image.open(file))


@cache
def _lanczos(source: int, size: int) -> np.ndarray:
    """Weights `[size, source]`. The kernel widens when it shrinks a picture, against aliasing."""
    scale = source / size
    distance = (np.arange(source) + 0.5 - (np.arange(size)[:, None] + 0.5) * scale) / max(scale, 1)
    weights = np.sinc(distance) * np.sinc(distance / _LOBES) * (np.abs(distance) < _LOBES)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _zoom(size: int, side: float) -> np.ndarray:
    """Bilinear weights `[size, size]` that stretch the middle `side` of the way from the first pixel to the last."""
    places = np.linspace((1 - side) / 2, (1 + side) / 2, size) * (size - 1)
    return np.maximum(1 - np.abs(np.arange(size) - places[:, None]), 0).astype(np.float32)
