"""Whether the tool is against something, and what that does to its steps."""

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.safety import SafetyConfig
from vla_rl_robot.safety.geometry import length

# Shares of `safety.max_force`: a force above the error of a Franka's estimate, and the most that actions build up.
_TOUCHING, _PRESSING = 0.3, 0.6
_CLEAR_M = 0.003  # from where it last touched, a tool that feels no force is in free space again


class Contact:
    """What the tool touches, followed from status to status. Positions and steps are `[3]`."""

    def __init__(self, safety: SafetyConfig) -> None:
        self._safety = safety
        self.outward: np.ndarray | None = None  # the direction in which the surface pushes; None in free space
        self.press = 0.0  # the force, as a share of the most that actions build up
        self.strikes = 0  # contacts that have begun
        self._first = self._last = self._tool = np.zeros(3)  # where the tool first and last touched, and where it is

    def update(self, status: BridgeStatus) -> None:
        assert status.state is not None
        self._tool = status.state.pose[:3]
        force = np.zeros(3) if status.state.force is None else np.array(status.state.force, float)
        if status.holds_object:  # its weight is no contact
            force[2] = max(force[2], 0.0)
        share = length(force) / self._safety.max_force
        self.press = share / _PRESSING if share > _TOUCHING else 0.0
        if self.press:
            if self.outward is None:
                self._first, self.strikes = self._tool, self.strikes + 1
            self.outward, self._last = force / length(force), self._tool
        elif length(self._tool - self._last) > _CLEAR_M:
            self.outward = None

    def depth(self, point: np.ndarray) -> float:
        """How far `point` lies inside the surface.

        That is no further out than where the contact began. A load or a pull does not end when the arm gives way, so
        the arm would follow it without end.
        """
        if self.outward is None:
            return 0.0
        return max(min(float((each - point) @ self.outward) for each in (self._tool, self._first)), 0.0)

    def yielding(self, step: np.ndarray, target: np.ndarray) -> np.ndarray:
        """A `step` of `target`, changed so that it winds nothing up.

        Steps into the surface build up force, but not to the limit. A step away from it starts on the surface.
        """
        if self.outward is None:
            return step
        away = float(step @ self.outward)
        if away > 0:
            return step + self.depth(target) * self.outward
        return step - away * self.outward if self.press > 1 else step
