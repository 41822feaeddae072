"""Differences between commands, alike for poses and for joints."""

from __future__ import annotations

import numpy as np

from vla_rl_robot.safety.geometry import displaced, displacement
from vla_rl_robot.safety.messages import ArmState, Space


class Coordinates:
    """A *step* is a translation and a rotation vector `[6]` between poses, or `[7]` angles between joints."""

    def __init__(self, space: Space) -> None:
        self.poses = space is Space.POSE
        self.zero = np.zeros(6 if self.poses else 7)

    def measured(self, state: ArmState) -> np.ndarray:
        return state.pose if self.poses else state.joints

    def step(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return displacement(start, end) if self.poses else end - start

    def moved(self, start: np.ndarray, step: np.ndarray) -> np.ndarray:
        return displaced(start, step) if self.poses else start + step
