"""Balls and unit quaternions (xyzw), without SciPy."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def length(vector: np.ndarray) -> float:
    return math.hypot(*vector.tolist())


def within(point: np.ndarray, centre: np.ndarray, radius: float) -> np.ndarray:
    """The nearest point to `point` in a ball."""
    distance = math.dist(point.tolist(), centre.tolist())
    return point if distance <= radius else centre + (point - centre) * (radius / distance)


def _product(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float, float]:
    """In scalars, which for four numbers is several times faster than NumPy."""
    (a, b, c, d), (x, y, z, w) = first, second
    return (
        d * x + a * w + b * z - c * y,
        d * y + b * w + c * x - a * z,
        d * z + c * w + a * y - b * x,
        d * w - a * x - b * y - c * z,
    )


def multiply(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.array(_product(first.tolist(), second.tolist()))


def inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * (-1.0, -1.0, -1.0, 1.0)


def rotate(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    x, y, z, w = quaternion.tolist()
    return np.array(_product(_product((x, y, z, w), (*vector.tolist(), 0.0)), (-x, -y, -z, w))[:3])


def turn_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The shortest base-frame rotation vector from `start` to `end`, whatever their signs."""
    a, b, c, d = start.tolist()
    x, y, z, w = _product(end.tolist(), (-a, -b, -c, d))
    sine = math.hypot(x, y, z)
    scale = math.copysign(2 * math.atan2(sine, abs(w)) / sine if sine > 1e-12 else 2.0, w)
    return np.array((x * scale, y * scale, z * scale))


def turned(start: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """`start` after the base-frame rotation vector `turn`."""
    x, y, z = turn.tolist()
    angle = math.hypot(x, y, z)
    scale = math.sin(angle / 2) / angle if angle > 1e-12 else 0.5
    return np.array(_product((x * scale, y * scale, z * scale, math.cos(angle / 2)), start.tolist()))


def separation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance and the angle `[2]` between two poses `[7]`."""
    return np.array((math.dist(first.tolist()[:3], second.tolist()[:3]), length(turn_between(first[3:], second[3:]))))


def displacement(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The translation and the rotation vector `[6]` from one pose to another."""
    return np.concatenate((end[:3] - start[:3], turn_between(start[3:], end[3:])))


def displaced(start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The pose `start` after the displacement `step`."""
    return np.concatenate((start[:3] + step[:3], turned(start[3:], step[3:])))
