"""What the person at the robot is asking for: who controls the arm, how it moves, and what the gripper does."""

import math
from collections.abc import Iterable

import numpy as np

from vla_rl_robot.driver import MOVES, Twist

# A terminal tells of no key's release. It repeats a held key, but only after a delay: 0.66 s under X11, less elsewhere.
REPEAT_DELAY_S = 0.8
_REPEAT_S = 0.15  # the longest gap between two repeats
_STALE_S = 0.25  # a twist of this age no longer steers
_REVERSAL_S = 0.25  # a stick that passes through its centre has not been let go
_STROKE_S = 0.8  # the arm waits for the fingers after a gripper word
_KEY_MOVE = np.array([0.4, 0.4, 0.4, 0.1, 0.1, 0.1])


class OperatorInput:
    """Tracks the operator's words and joysticks.

    Being in control and moving differ: between a key's press and its first repeat, the person's action is zero. Their
    choice of gripper stays after the policy has the arm back, until the policy asks for the same or the person says
    "handback".
    """

    motion: np.ndarray | None  # [6] while the person is in control, and then perhaps zero
    _request: bool | None
    _control_until: float

    def __init__(self, deadband: float, period_s: float = 0.1, fastest: np.ndarray = _KEY_MOVE) -> None:
        """`fastest` `[6]` is the largest action within the speed limits, which a device gives at full travel."""
        self._deadband, self._fastest = deadband, fastest
        self._key_s = max(_REPEAT_S, 1.5 * period_s)  # so that no tap falls between two actions
        self.closed = False  # the gripper, as whoever acts has left it
        self.reset()

    def reset(self) -> None:
        """Drop all that was said, and give the arm and the gripper back to the policy."""
        self.said: list[str] = []  # the words that are about neither motion nor control
        self._hand_back()

    @property
    def in_control(self) -> bool:
        return self.motion is not None

    @property
    def taken_over(self) -> bool:
        """Whether the person has said "takeover", and not yet "handback"."""
        return self._control_until == math.inf

    def update(self, now: float, words: Iterable[str], twist: Twist | None = None, device: Twist | None = None) -> None:
        """Take the words since the last call, the driver's latest twist, and that of a SpaceMouse or a gamepad."""
        for word in words:
            self._take(word, now)
        steered = _steering(twist, now, self._deadband) + self._fastest * _steering(device, now, 0.0)
        if steered.any():
            self._control(now + _REVERSAL_S)
        keyed = self._keyed if now < self._keyed_until else np.zeros(6)
        self.motion = np.clip(keyed + steered, -1, 1) if now < self._control_until else None

    def gripper(self, wish: bool | None) -> tuple[bool, bool]:
        """Decide the gripper, once for each action. `wish` is whether the policy wants it closed, or None.

        Returns whether the gripper closes, and whether that is the person's choice and not the policy's.
        """
        self._request = None
        if self.in_control:
            return self.closed, True
        if wish == self.closed:
            self._overridden = False
        if wish is not None and not self._overridden:
            self.closed = wish
        return self.closed, self._overridden

    def take_grip(self) -> bool | None:
        """Return whether the person has asked to close (True) or to open since the last call, or None for neither."""
        request, self._request = self._request, None
        return request

    def _take(self, word: str, now: float) -> None:
        if word in MOVES:
            axis, backwards = divmod(MOVES.index(word), 2)
            self._keyed = np.eye(6)[axis] * _KEY_MOVE * (-1 if backwards else 1)
            self._keyed_until = now + self._key_s
            self._control(now + max(REPEAT_DELAY_S, self._key_s))
        elif word in ("open", "close", "gripper"):
            self.closed = not self.closed if word == "gripper" else word == "close"
            self._overridden, self._request = True, self.closed
            self._control(now + max(_STROKE_S, self._key_s))
        elif word == "takeover":
            self._control(math.inf)
        elif word == "handback":
            self._hand_back()
        else:
            self.said.append(word)

    def _control(self, until: float) -> None:
        self._control_until = max(self._control_until, until)

    def _hand_back(self) -> None:
        self.motion = None
        self._keyed, self._keyed_until, self._control_until = np.zeros(6), -math.inf, -math.inf
        self._overridden = False
        self._request = None


def _steering(twist: Twist | None, now: float, deadband: float) -> np.ndarray:
    if twist is None or abs(now - twist.stamp) >= _STALE_S or not np.isfinite(twist.motion).all():
        return np.zeros(6)
    return np.where(np.abs(twist.motion) > deadband, twist.motion, 0.0)
