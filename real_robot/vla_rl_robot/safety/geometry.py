"""Balls and unit quaternions (xyzw), without SciPy."""

from __future__ import annotations

import math

import numpy as np


def length(vector: np.ndarray) -> float:
    return math.hypot(*vector.tolist())


def within(point: np.ndarray, centre: np.ndarray, radius: float) -> np.ndarray:
    """The nearest point to `point` in a ball."""
    distance = length(point - centre)
    return point if distance <= radius else centre + (point - centre) * (radius / distance)


def multiply(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    (a, b, c, d), (x, y, z, w) = first.tolist(), second.tolist()
    return np.array(
        (
            d * x + a * w + b * z - c * y,
            d * y + b * w + c * x - a * z,
            d * z + c * w + a * y - b * x,
            d * w - a * x - b * y - c * z,
        )
    )


def inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * (-1.0, -1.0, -1.0, 1.0)


def rotate(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return multiply(multiply(quaternion, np.append(vector, 0.0)), inverse(quaternion))[:3]


def turn_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The shortest base-frame rotation vector from `start` to `end`, whatever their signs."""
    relative = multiply(end, inverse(start))
    sine = length(relative[:3])
    angle = 2 * math.atan2(sine, abs(relative[3]))
    return relative[:3] * math.copysign(angle / sine if sine > 1e-12 else 2.0, relative[3])


def turned(start: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """`start` after the base-frame rotation vector `turn`."""
    angle = length(turn)
    scale = math.sin(angle / 2) / angle if angle > 1e-12 else 0.5
    return multiply(np.append(turn * scale, math.cos(angle / 2)), start)


def separation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance and the angle `[2]` between two poses `[7]`."""
    return np.array((length(first[:3] - second[:3]), length(turn_between(first[3:], second[3:]))))
