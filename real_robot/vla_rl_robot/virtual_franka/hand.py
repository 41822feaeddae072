"""The Franka Hand, which works through its goals one by one, and CRISP's adapter in front of it."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import mujoco

from vla_rl_sims.tabletop.panda import FINGER_OPEN

_MOST_FORCE = 70.0
_THERE, _STILL = 0.0005, 0.002  # m and m/s of one finger
_ADAPTER_OPEN, _ADAPTER_SPEED, _ADAPTER_FORCE = 0.07, 0.1, 50.0


class Goal(NamedTuple):
    number: int | None  # None: nobody waits for its result
    close: bool
    speed: float  # of the width
    force: float  # of each finger


class Hand:
    """`finished(number, error)` is told of each goal's end. The error of a success is empty."""

    def __init__(self, finished: Callable[[int, str], None]) -> None:
        self._finished = finished
        self._goals: deque[Goal] = deque()
        self._begun = False
        self._grasp: Goal | None = None  # whose force the fingers keep up
        self._setpoint = FINGER_OPEN
        self._adapter_closing = False
        self.refusing = False  # every goal fails

    def attach(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        model.actuator_forcerange[7:9] = -_MOST_FORCE, _MOST_FORCE
        self._qpos, self._qvel, self._ctrl = data.qpos, data.qvel, data.ctrl
        self._gain = float(model.actuator_gainprm[7, 0])
        self._ctrl[7:9] = self._setpoint

    @property
    def width(self) -> float:
        return min(max(self._qpos.item(7) + self._qpos.item(8), 0.0), 2 * FINGER_OPEN)

    @property
    def closing(self) -> bool:
        """Whether it grasps, or is on its way to."""
        return self._goals[-1].close if self._goals else self._grasp is not None

    def take(self, goal: Goal) -> None:
        self._goals.append(goal)

    def adapt(self, close: bool) -> None:
        """CRISP's adapter passes a command on only if both the width and its own last command are the opposite."""
        if close == (self.width > _ADAPTER_OPEN) and close != self._adapter_closing:
            self._adapter_closing = close
            self.take(Goal(None, close, _ADAPTER_SPEED, _ADAPTER_FORCE))

    def hand_over(self, speed: float, force: float) -> None:
        """Something has been put between the fingers, and they grasp it."""
        while self._goals:
            self._finish("")
        self._grasp, self._adapter_closing = Goal(None, True, speed, force), True
        self._ctrl[7:9] = self._setpoint = self.width / 2 - force / self._gain

    def advance(self, seconds: float) -> None:
        if self._goals and not self._begun:
            self._begin(self._goals[0])
        goal = self._goals[0] if self._begun else self._grasp
        if goal is None:
            return
        finger, stride = self.width / 2, goal.speed / 2 * seconds
        pressing = goal.force if goal.close else _MOST_FORCE
        if goal.close:
            furthest = finger - pressing / self._gain if finger > _THERE else 0.0
            self._setpoint = max(self._setpoint - stride, furthest)
        else:
            furthest = min(finger + pressing / self._gain, FINGER_OPEN)
            self._setpoint = min(self._setpoint + stride, furthest)
        self._ctrl[7:9] = self._setpoint
        if self._begun and self._setpoint == furthest and abs(self._qvel.item(7)) < _STILL:
            self._grasp = goal if goal.close else None
            self._finish("" if goal.close or finger > FINGER_OPEN - 2 * _THERE else "The fingers are blocked.")

    def _begin(self, goal: Goal) -> None:
        if self.refusing:
            self._finish("The hand refused the command.")
            return
        grasping, self._grasp = self._grasp is not None, None
        self._ctrl[7:9] = self._setpoint = self.width / 2
        if grasping and goal.close:
            self._finish("The hand was grasping already, and has let go.")
        else:
            self._begun = True

    def _finish(self, error: str) -> None:
        number, self._begun = self._goals.popleft().number, False
        if number is not None:
            self._finished(number, error)
