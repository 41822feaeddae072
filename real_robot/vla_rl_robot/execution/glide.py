"""The path of the setpoint between a policy's Cartesian targets."""

import numpy as np

from vla_rl_robot.execution.contact import Contact
from vla_rl_robot.execution.coordinates import Poses
from vla_rl_robot.safety import SafetyConfig
from vla_rl_robot.safety.geometry import length

_SLOWEST, _CREEP = 0.25, 0.1  # shares of the speed limit: in free space, and in contact
_AWAY = 0.5  # the cosine with the force from which a step leaves the surface
_RELIEF_S = 0.1  # the time constant with which too much force is taken off


class Glide:
    """One episode's setpoint, which moves towards each target in a straight line.

    A policy that is faster than the speed limit is slowed by one factor throughout. Cut off at the limit, it would
    no longer slow down near objects, and would strike them at full speed.
    """

    def __init__(self, safety: SafetyConfig, contact: Contact, start: np.ndarray, now: float) -> None:
        self._limit, self._space, self._contact = safety.translation_speed, Poses(safety), contact
        self._point = self._target = start
        self._fastest = self._speed = self._limit
        self._time = now

    @property
    def seconds_left(self) -> float:
        return length(self._target[:3] - self._point[:3]) / self._speed

    def aim(self, target: np.ndarray, asked_speed: float, since: float) -> None:
        """Head for `target` from the time `since` on. `asked_speed` is the policy's own, in m/s."""
        self._fastest = max(self._fastest, asked_speed)
        self._target, self._time = target, since
        self._speed = self._limit * max(asked_speed / self._fastest, _SLOWEST)

    def restart(self, point: np.ndarray, now: float) -> None:
        self._point, self._time = point, now

    def advance(self, now: float) -> np.ndarray:
        seconds, self._time = now - self._time, now
        step = self._space.between(self._point, self._target)
        if seconds < self.seconds_left:
            step *= seconds / self.seconds_left
        if self._contact.outward is not None:
            step = self._creeping(step, self._contact.outward, seconds)
        self._point = self._space.moved(self._point, step)
        return self._point

    def _creeping(self, step: np.ndarray, outward: np.ndarray, seconds: float) -> np.ndarray:
        """Along a surface the setpoint creeps. Into it, it goes ever more slowly as the force nears a press."""
        creep, size, press = _CREEP * self._limit * seconds, length(step[:3]), self._contact.press
        if size > creep and step[:3] @ outward < _AWAY * size:
            step = step * creep / size
        allowed = creep * (1 - press)
        if press > 1:
            allowed = -self._contact.depth(self._point[:3]) * (1 - 1 / press) * min(seconds / _RELIEF_S, 1.0)
        step[:3] += max(-float(step[:3] @ outward) - allowed, 0.0) * outward
        return step
