"""What the person at the robot is asking for."""

import math

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.driver import MOVES

_HELD_S = 0.25  # a terminal tells of no key's release, and a joystick may fall silent
_GRIP_S = 0.5  # for which a gripper key takes over
_KEY_MOVE = np.array([0.4, 0.4, 0.4, 0.1, 0.1, 0.1])


class OperatorInput:
    def __init__(self, deadband: float) -> None:
        self._deadband = deadband
        self.closed = False  # the gripper, as whoever acts has left it
        self.forget()

    def forget(self) -> None:
        self.said: list[str] = []
        self.motion: np.ndarray | None = None  # [6], while the person is in control
        self._keyed, self._keyed_at, self._gripped_at = np.zeros(6), -math.inf, -math.inf

    def hear(self, report: BridgeStatus) -> None:
        now = report.time
        for word in report.words:
            if word in MOVES:
                axis, backwards = divmod(MOVES.index(word), 2)
                self._keyed, self._keyed_at = np.eye(6)[axis] * _KEY_MOVE * (-1 if backwards else 1), now
            elif word in ("open", "close", "gripper"):
                self.closed, self._gripped_at = not self.closed if word == "gripper" else word == "close", now
            else:
                self.said.append(word)
        motion = self._keyed if now - self._keyed_at < _HELD_S else np.zeros(6)
        twist = report.twist
        if twist is not None and abs(now - twist.stamp) < _HELD_S and np.isfinite(twist.motion).all():
            motion = motion + twist.motion * (np.abs(twist.motion) > self._deadband)
        self.motion = np.clip(motion, -1, 1) if motion.any() or now - self._gripped_at < _GRIP_S else None
