"""Poses, unit quaternions (xyzw) and the Franka's forward kinematics, without SciPy. Both models share a geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from vla_rl_robot.safety.messages import ArmState, Space

# Franka's modified Denavit-Hartenberg rows: (a, d, alpha).
LINKS = (
    (0.0, 0.333, 0.0),
    (0.0, 0.0, -math.pi / 2),
    (0.0, 0.316, math.pi / 2),
    (0.0825, 0.0, math.pi / 2),
    (-0.0825, 0.384, -math.pi / 2),
    (0.0, 0.0, math.pi / 2),
    (0.088, 0.0, math.pi / 2),
)
FLANGE = 0.107  # metres along the last joint's axis


class Coordinates:
    """Differences between commands. A *step* is a translation and a rotation vector `[6]`, or joint angles `[7]`."""

    def __init__(self, space: Space) -> None:
        self.poses = space is Space.POSE
        self.zero = np.zeros(6 if self.poses else 7)

    def measured(self, state: ArmState) -> np.ndarray:
        return state.pose if self.poses else state.joints

    def step(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return displacement(start, end) if self.poses else end - start

    def moved(self, start: np.ndarray, step: np.ndarray) -> np.ndarray:
        return displaced(start, step) if self.poses else start + step


class ToolKinematics:
    """Where joint angles put the tool. Its mounting is read from one state, so no setting can disagree with it."""

    def __init__(self, state: ArmState) -> None:
        position, quaternion = _wrist(state.joints)
        self._offset = rotate(inverse(quaternion), state.pose[:3] - position)
        self._turn = multiply(inverse(quaternion), state.pose[3:])

    @property
    def offset(self) -> np.ndarray:
        """The vector `[3]` from the flange to the tool, on the flange's axes."""
        return self._offset - (0.0, 0.0, FLANGE)

    def pose(self, joints: np.ndarray) -> np.ndarray:
        position, quaternion = _wrist(joints)
        return np.concatenate((position + rotate(quaternion, self._offset), multiply(quaternion, self._turn)))


def length(vector: np.ndarray) -> float:
    return math.hypot(*vector.tolist())


def within(point: np.ndarray, centre: np.ndarray, radius: float) -> np.ndarray:
    """Return the point nearest to `point` in the ball of `radius` around `centre`."""
    distance = math.dist(point.tolist(), centre.tolist())
    return point if distance <= radius else centre + (point - centre) * (radius / distance)


def multiply(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.array(_product(first.tolist(), second.tolist()))


def inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * (-1.0, -1.0, -1.0, 1.0)


def rotate(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    x, y, z, w = quaternion.tolist()
    return np.array(_product(_product((x, y, z, w), (*vector.tolist(), 0.0)), (-x, -y, -z, w))[:3])


def turn_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the shortest base-frame rotation vector from the quaternion `start` to `end`, whatever their signs."""
    a, b, c, d = start.tolist()
    x, y, z, w = _product(end.tolist(), (-a, -b, -c, d))
    sine = math.hypot(x, y, z)
    scale = math.copysign(2 * math.atan2(sine, abs(w)) / sine if sine > 1e-12 else 2.0, w)
    return np.array((x * scale, y * scale, z * scale))


def turned(start: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """Return the quaternion `start` after the base-frame rotation vector `turn`."""
    x, y, z = turn.tolist()
    angle = math.hypot(x, y, z)
    scale = math.sin(angle / 2) / angle if angle > 1e-12 else 0.5
    return np.array(_product((x * scale, y * scale, z * scale, math.cos(angle / 2)), start.tolist()))


def separation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distance and the angle `[2]` between two poses `[7]`."""
    return np.array((math.dist(first.tolist()[:3], second.tolist()[:3]), length(turn_between(first[3:], second[3:]))))


def displacement(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the translation and the rotation vector `[6]` from one pose to another."""
    return np.concatenate((end[:3] - start[:3], turn_between(start[3:], end[3:])))


def displaced(start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return the pose `start` after the displacement `step` `[6]`."""
    return np.concatenate((start[:3] + step[:3], turned(start[3:], step[3:])))


def _wrist(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and quaternion of the last joint's frame. It uses scalars, which is faster than NumPy."""
    px = py = pz = x = y = z = 0.0
    w = 1.0
    for (a, d, alpha), angle in zip(LINKS, joints.tolist()):
        sin, cos = math.sin(alpha / 2), math.cos(alpha / 2)
        x, y, z, w = cos * x + sin * w, cos * y + sin * z, cos * z - sin * y, cos * w - sin * x
        px += a * (1 - 2 * (y * y + z * z)) + d * 2 * (x * z + y * w)
        py += a * 2 * (x * y + z * w) + d * 2 * (y * z - x * w)
        pz += a * 2 * (x * z - y * w) + d * (1 - 2 * (x * x + y * y))
        sin, cos = math.sin(angle / 2), math.cos(angle / 2)
        x, y, z, w = cos * x + sin * y, cos * y - sin * x, cos * z + sin * w, cos * w - sin * z
    return np.array((px, py, pz)), np.array((x, y, z, w))


def _product(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float, float]:
    """Multiply quaternions in scalars, which for four numbers is several times faster than NumPy."""
    (a, b, c, d), (x, y, z, w) = first, second
    return (
        d * x + a * w + b * z - c * y,
        d * y + b * w + c * x - a * z,
        d * z + c * w + a * y - b * x,
        d * w - a * x - b * y - c * z,
    )
