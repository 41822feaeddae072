"""What the supervisor makes of the arm's states: a checked and tared state, and velocities."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from vla_rl_robot.safety.checks import check_age, checked_state
from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.coordinates import Coordinates
from vla_rl_robot.safety.geometry import length
from vla_rl_robot.safety.messages import ArmState, Fault, Reason

_VELOCITY_S = 0.025  # the shortest difference that is taken: over less, the stamps' jitter would dominate
_TARE_ARM = 0.2  # metres: `max_tare` at this distance is the largest torque that is tared


class Sensing:
    def __init__(self, config: SafetyConfig) -> None:
        self._config = config
        self._expected = np.concatenate((config.tare or np.zeros(3), np.zeros(3)))
        self.tare = self._expected  # [6]: the force and torque that are taken off
        self._tared = False
        self._raw: ArmState | None = None
        self._recent: deque[ArmState] = deque(maxlen=64)  # untared, with distinct stamps
        self.state: ArmState | None = None  # the latest that was usable, tared
        self.arrived = -math.inf  # when its stamp was first seen

    def read(self, raw: ArmState | None, now: float) -> ArmState:
        """`raw` checked and tared. Raises a Fault if it is not usable."""
        if raw is None:
            raise Fault(Reason.STALE_STATE, "The arm has reported no state. Check that its driver is running.")
        check_age(Reason.STALE_STATE, "The arm's state", raw.stamp, now, self._config.state_timeout, "state_timeout")
        if raw is not self._raw:
            checked = checked_state(raw)
            gap = checked.stamp - self._recent[-1].stamp if self._recent else math.inf
            if gap == 0:
                self._recent.pop()
            else:
                self.arrived = now
            if not 0 <= gap <= self._config.state_timeout:
                self._recent.clear()
            self._recent.append(checked)
            self._raw, self.state = raw, self._less_tare(checked)
        assert self.state is not None
        return self.state

    def shown(self, raw: ArmState | None) -> ArmState | None:
        """What the policy sees of the driver's latest state, which may be newer than the last tick."""
        if raw is None or raw is self._raw:
            return raw and self.state
        try:
            return self._less_tare(checked_state(raw))
        except Fault:
            return raw

    def take_tare(self) -> None:
        """Count the present reading as no contact, unless it is too large for that.

        A later tare replaces an earlier one only if it is nearer to what is expected. So tares cannot add up, and a
        contact that is there at a later arming is not hidden.
        """
        latest = self._recent[-1]
        if latest.force is None:
            return
        tare, most = self.tare.copy(), self._config.max_tare
        for part, reading, bound in ((slice(3), latest.force, most), (slice(3, 6), latest.torque, most * _TARE_ARM)):
            if self._tared:
                bound = length(tare[part] - self._expected[part])
            if reading is None or length(reading - self._expected[part]) > bound:
                break
            tare[part] = reading
        if self._tared or length(latest.force - self._expected[:3]) <= most:
            self.tare, self._tared = tare, True
            self.state = self._less_tare(latest)

    def velocity(self, coordinates: Coordinates) -> np.ndarray:
        """A step per second, between the latest state and one shortly before it."""
        for earlier in reversed(self._recent):
            latest = self._recent[-1]
            if (dt := latest.stamp - earlier.stamp) >= _VELOCITY_S:
                return coordinates.step(coordinates.measured(earlier), coordinates.measured(latest)) / dt
        return coordinates.zero

    def _less_tare(self, state: ArmState) -> ArmState:
        force = None if state.force is None else state.force - self.tare[:3]
        torque = None if state.torque is None else state.torque - self.tare[3:]
        return ArmState(state.stamp, state.pose, state.joints, force, state.reflex, torque)
