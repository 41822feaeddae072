"""The path of the setpoint between a policy's Cartesian targets."""

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.execution.contact import contact_force, press_share
from vla_rl_robot.execution.coordinates import Poses
from vla_rl_robot.safety import SafetyConfig
from vla_rl_robot.safety.geometry import length

_SLOWEST, _CREEP = 0.25, 0.1  # shares of the speed limit: in free space, and in contact
_AWAY = 0.5  # the cosine with the force from which a step leaves the surface
_CLEAR_M = 0.003  # from where it last touched, a tool that feels no force is in free space again
_RELIEF_S = 0.1  # the time constant with which too much force is taken off


class Glide:
    """One episode's setpoint, which moves towards each target in a straight line.

    A policy that is faster than the speed limit is slowed by one factor throughout. Cut off at the limit, it would
    no longer slow down near objects, and would strike them at full speed.
    """

    def __init__(self, safety: SafetyConfig, start: np.ndarray, now: float) -> None:
        self._safety, self._space = safety, Poses(safety)
        self.point = self._target = start
        self._fastest = self._speed = safety.translation_speed
        self._time = now
        self._touched: tuple[np.ndarray, np.ndarray] | None = None  # the tool's position then, and the force

    @property
    def seconds_left(self) -> float:
        return length(self._target[:3] - self.point[:3]) / self._speed

    @property
    def in_contact(self) -> bool:
        return self._touched is not None

    def aim(self, target: np.ndarray, asked_speed: float, since: float) -> None:
        """Head for `target` from the time `since` on. `asked_speed` is the policy's own, in m/s."""
        limit = self._safety.translation_speed
        self._fastest = max(self._fastest, asked_speed)
        self._target, self._time = target, since
        self._speed = limit * max(asked_speed / self._fastest, _SLOWEST)

    def strikes(self, status: BridgeStatus) -> bool:
        """Note a contact, and say whether it is a new one."""
        assert status.state is not None
        position, was_free = status.state.pose[:3], not self.in_contact
        if (force := contact_force(status, self._safety)) is not None:
            self._touched = position, force
            return was_free
        if self._touched is not None and length(position - self._touched[0]) > _CLEAR_M:
            self._touched = None
        return False

    def restart(self, point: np.ndarray, now: float) -> None:
        self.point, self._time = point, now

    def advance(self, status: BridgeStatus, now: float) -> np.ndarray:
        seconds, self._time = now - self._time, now
        step = self._space.between(self.point, self._target)
        if seconds < self.seconds_left:
            step *= seconds / self.seconds_left
        if self._touched is not None:
            step = self._creeping(step, self._touched[1] / length(self._touched[1]), status, seconds)
        self.point = self._space.moved(self.point, step)
        return self.point

    def _creeping(self, step: np.ndarray, outward: np.ndarray, status: BridgeStatus, seconds: float) -> np.ndarray:
        """Along a surface the setpoint creeps. Into it, it goes ever more slowly as the force nears a press."""
        assert status.state is not None
        creep, size = _CREEP * self._safety.translation_speed * seconds, length(step[:3])
        if size > creep and step[:3] @ outward < _AWAY * size:
            step = step * creep / size
        force = contact_force(status, self._safety)
        press = 0.0 if force is None else press_share(force, self._safety)
        allowed = creep * (1 - press)
        if press > 1:
            depth = max(float((status.state.pose[:3] - self.point[:3]) @ outward), 0.0)
            allowed = -depth * (1 - 1 / press) * min(seconds / _RELIEF_S, 1.0)
        step[:3] += max(-float(step[:3] @ outward) - allowed, 0.0) * outward
        return step
