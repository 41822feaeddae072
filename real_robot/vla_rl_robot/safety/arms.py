"""What the Panda and the FR3 can do.

Joint ranges and speeds are from franka_description's `joint_limits.yaml`, and Cartesian rates from Franka's FCI
specification. Joint accelerations and jerks, and the FR3's slowing near its stops, are from libfranka's
`rate_limiting.h`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Rates(NamedTuple):
    """In metres or radians, per second, second² and second³."""

    speed: float
    acceleration: float
    jerk: float


@dataclass(frozen=True)
class Arm:
    """`joint` holds the weakest joint's rates.

    With `slowing`, a pair (c, k) for each joint, its speed towards a stop `d` away may not pass sqrt(k d) - c.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    joint: Rates
    translation: Rates
    rotation: Rates
    slowing: tuple[tuple[float, float], ...] = ()

    def joint_range(self, margin: float, speed: float) -> tuple[np.ndarray, np.ndarray]:
        """The angles that are `margin` from the stops, and at which the arm permits `speed`."""
        inset = np.maximum(margin, [(speed + c) ** 2 / k for c, k in self.slowing] or 0.0)
        return np.array(self.low) + inset, np.array(self.high) - inset


ARMS = {
    "panda": Arm(
        low=(-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973),
        high=(2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973),
        joint=Rates(2.175, 7.5, 3750.0),
        translation=Rates(1.7, 13.0, 6500.0),
        rotation=Rates(2.5, 25.0, 12500.0),
    ),
    "fr3": Arm(
        low=(-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159),
        high=(2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159),
        joint=Rates(2.62, 7.5, 3750.0),  # acceleration and jerk are kept to those of the Panda's weakest joint
        translation=Rates(3.0, 9.0, 4500.0),
        rotation=Rates(2.5, 17.0, 8500.0),
        slowing=((0.3, 12.0), (0.2, 5.17), (0.2, 7.0), (0.3, 8.0), (0.35, 34.0), (0.35, 11.0), (0.35, 34.0)),
    ),
}
