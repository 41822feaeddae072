"""Bounded acceleration and jerk from bounded speed, by two moving averages."""

from __future__ import annotations

import numpy as np

from vla_rl_robot.safety.arms import Rates

BLOCKED = 0.05  # a guide that makes less than this share of its step stands still
REACH = 0.8  # the share of a lead that a guide may use; the rest is room for the measurement's noise


class Smoother:
    """Follows a *guide*, a point that the caller moves no faster than V = `rates.speed`, in any one norm.

    The output is the guide's path averaged over T1 = 2V / A seconds and again over T2 = 2A / J. An average over T
    turns a signal bounded by B into one whose derivative is bounded by 2B / T, which gives the acceleration A and
    the jerk J. Being an average, the output also stays in any convex set that the guide stays in, so it brakes in
    time for every wall. It never overshoots, and it rests on the guide T1 + T2 after the guide stops.

    The averages are integrated exactly, in continuous time. Ticks only sample that curve, so their spacing
    cannot break a limit.
    """

    def __init__(self, start: np.ndarray, rates: Rates) -> None:
        self.guide, self.speed = start, rates.speed
        self._first, self._second = 2 * rates.speed / rates.acceleration, 2 * rates.acceleration / rates.jerk
        # The guide's recent path: a velocity for each tick, and how long each tick's ends stay in the window.
        self._velocities = np.empty((0, len(start)))
        self._remaining = np.array([self._first + self._second])
        self._delays = np.array([[0.0], [self._first], [self._second]])
        self._weights = np.array([1.0, -1.0, -1.0]) / (6 * self._first * self._second)
        self._moving_s = 0.0  # until the output rests on the guide

    def advance(self, guide: np.ndarray, dt: float) -> np.ndarray:
        """Move the guide in a straight line during `dt` seconds, and return the output at the end."""
        window = self._first + self._second
        if dt > 0:
            self._moving_s = self._moving_s - dt if guide.tolist() == self.guide.tolist() else window
        if self._moving_s <= 0:
            self._remaining, self._velocities = self._remaining[-1:], self._velocities[:0]
            return self.guide
        if dt > 0:
            remaining = np.concatenate((self._remaining - dt, (window,)))
            expired = remaining[1:].searchsorted(0.0, "right")
            self._remaining = remaining[expired:]
            self._velocities = np.concatenate((self._velocities, ((guide - self.guide) / dt)[None]))[expired:]
            self.guide = guide
        # The output has yet to make a share of each past move. This cubic is that share's integral over time.
        left = np.maximum(self._remaining - self._delays, 0.0)
        owed = self._weights.dot(left * left * left)
        return self.guide - (owed[1:] - owed[:-1]).dot(self._velocities)
