"""Where joint angles put the tool. The Panda and the FR3 share their geometry."""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.geometry import inverse, multiply, rotate
from vla_rl_robot.safety.messages import ArmState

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


def _wrist(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The position and quaternion of the last joint's frame. In scalars, as it runs several times a millisecond."""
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


class Tool:
    """The tool that the driver reports. Its mounting is read off one state, so no setting can disagree with it."""

    def __init__(self, state: ArmState) -> None:
        position, quaternion = _wrist(state.joints)
        self._offset = rotate(inverse(quaternion), state.pose[:3] - position)
        self._turn = multiply(inverse(quaternion), state.pose[3:])

    @property
    def offset(self) -> np.ndarray:
        """`[3]`: from the flange to the tool, on the flange's axes."""
        return self._offset - (0.0, 0.0, FLANGE)

    def pose(self, joints: np.ndarray) -> np.ndarray:
        position, quaternion = _wrist(joints)
        return np.concatenate((position + rotate(quaternion, self._offset), multiply(quaternion, self._turn)))
