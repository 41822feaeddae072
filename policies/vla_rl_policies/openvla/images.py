"""Frames as OpenVLA's evaluation prepares them in TensorFlow: JPEG, Lanczos resize, centre crop."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from vla_rl_policies.openvla.jpeg import through_jpeg

_LOBES = 3
_WEIGHT_BITS = 21  # a byte times two such weights is exact in float64, so no pixel depends on the batch or device


def prepare(frames: Tensor, size: int, jpeg: bool, crop: float) -> Tensor:
    """uint8 `[B, H, W, 3]` as uint8 `[B, 3, size, size]`, on their device. `crop` is the share of the area kept."""
    planes, device = frames.permute(0, 3, 1, 2).contiguous().double(), frames.device
    if jpeg:
        planes = through_jpeg(planes)
    height, width = planes.shape[2:]
    if (height, width) != (size, size):
        planes = (_lanczos(height, size, device) @ planes @ _lanczos(width, size, device).T).round_().clamp_(0, 255)
    if crop < 1:
        zoom = _zoom(size, crop**0.5, device)
        planes = (zoom @ planes @ zoom.T).mul_(255.5 / 255)  # TensorFlow scales [0, 1] by 255.5 and truncates
    return planes.byte()


@cache
def _lanczos(source: int, size: int, device: torch.device) -> Tensor:
    """Weights `[size, source]`. The kernel widens when it shrinks a picture, against aliasing."""
    scale = source / size
    distance = (np.arange(source) + 0.5 - (np.arange(size)[:, None] + 0.5) * scale) / max(scale, 1)
    weights = np.sinc(distance) * np.sinc(distance / _LOBES) * (np.abs(distance) < _LOBES)
    return _fixed_point(weights / weights.sum(1, keepdims=True), device)


@cache
def _zoom(size: int, side: float, device: torch.device) -> Tensor:
    """Bilinear weights `[size, size]` that stretch the middle `side` of the way from the first pixel to the last."""
    places = np.linspace((1 - side) / 2, (1 + side) / 2, size) * (size - 1)
    return _fixed_point(np.maximum(1 - np.abs(np.arange(size) - places[:, None]), 0), device)


def _fixed_point(weights: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy((weights * 2**_WEIGHT_BITS).round() / 2**_WEIGHT_BITS).to(device)
