"""The Franka Hand's settings, and the logic that sends it one goal at a time and checks that the fingers follow.

The hand takes most of a second for a stroke, and may ignore or fail a goal. A second grasp on a held object hangs,
fails or lets go, and a stop releases the object, so neither is ever sent (libfranka's issues 93, 108 and 111).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from vla_rl.contracts import require
from vla_rl_robot.driver import OPEN_WIDTH, Driver, GoalStatus
from vla_rl_robot.safety import Fault, Reason

OPEN_THRESHOLD = 0.9 * OPEN_WIDTH  # a hand that is found wider than this is open
ATTEMPTS = 3  # of a goal that the fingers do not follow
_EMPTY = 0.001  # metres: fingers that are closer together hold nothing
_MOVED = 0.002  # metres: a smaller change of width does not count as motion
_STILL_S = 0.15  # without motion, after which the fingers have stopped. The hand reports at 10 to 30 Hz.
_START_S = 0.7  # for the fingers to start moving, if the hand reports no results
_RESULT_S = 2.0  # for a result, beyond the time of a whole stroke


@dataclass(frozen=True)
class GripperConfig:
    speed: float = 0.1  # m/s
    force: float = 30.0  # N: the least that the Franka Hand applies, whatever it is asked for
    interval_s: float = 0.5  # the least between two commands: the Franka Hand drops those that come faster

    def __post_init__(self) -> None:
        require(0 < self.speed <= 0.1, "robot.gripper.speed", self.speed, "above 0 and at most 0.1")
        require(0 < self.force <= 70, "robot.gripper.force", self.force, "above 0 and at most 70")
        require(self.interval_s >= 0, "robot.gripper.interval_s", self.interval_s, "0 or more")


@dataclass(frozen=True)
class _Goal:
    close: bool
    sent: float
    width: float  # when it was sent


class Gripper:
    """Sends a goal only if one is wanted, the last goal has ended, and the fingers are not already there."""

    def __init__(self, config: GripperConfig, driver: Driver) -> None:
        self._config, self._driver = config, driver
        self._wanted: bool | None = None  # True: closed
        self._goal: _Goal | None = None  # in flight
        self._arrived = False  # its fingers have arrived, though its result may be yet to come
        self._reached: tuple[bool, float] | None = None  # by the last goal that took effect: closed, and the width
        self._attempts, self._sent = 0, -math.inf
        self._width, self._moved = math.inf, -math.inf  # where and when the fingers last moved

    def want(self, close: bool | None) -> None:
        """Ask to close or to open. None withdraws a request that has not been sent; a sent goal always finishes."""
        if close != self._wanted:
            self._wanted, self._attempts = close, 0

    @property
    def busy(self) -> bool:
        """Whether the fingers are moving, or have yet to start."""
        if self._goal is not None:
            return not self._arrived or self._wanted not in (None, self._goal.close)
        return self._wanted is not None and self._wanted != self._closed()

    @property
    def holds_object(self) -> bool:
        closed = self._closed() if self._goal is None else self._goal.close == self._arrived
        return closed and (self._driver.width or 0.0) > _EMPTY

    def tick(self, now: float) -> Fault | None:
        """Check on the goal in flight. Return a Fault, once, if the hand has failed."""
        width = self._driver.width
        if width is None:
            return None
        if abs(width - self._width) > self._config.speed * _STILL_S / 30:
            self._width, self._moved = width, now
        return None if self._goal is None else self._follow(now, self._goal, width)

    def send(self, now: float) -> None:
        """Send the wanted goal if it is due. Call this only while `Decision.live`."""
        close, width = self._wanted, self._driver.width
        if close is None or width is None or self._goal is not None or close == self._closed():
            return
        if now - self._sent >= self._config.interval_s:
            self._goal, self._arrived = _Goal(close, now, width), False
            self._sent, self._attempts = now, self._attempts + 1
            self._driver.grip(close)

    def _closed(self) -> bool:
        """Return what the last goal achieved or, if something else has moved the fingers since, judge by the width."""
        width = self._driver.width or 0.0
        if self._reached is not None:
            closed, then = self._reached
            if width < then + _MOVED if closed else width > then - _MOVED:
                return closed
        return width < OPEN_THRESHOLD

    def _follow(self, now: float, goal: _Goal, width: float) -> Fault | None:
        status, lasted = self._driver.goal, now - goal.sent
        travel = goal.width - width if goal.close else width - goal.width
        still = now - max(self._moved, goal.sent) >= _STILL_S
        at_end = width <= _EMPTY if goal.close else width >= OPEN_WIDTH - _EMPTY
        succeeded = status is GoalStatus.SUCCEEDED
        # A grasp's result is believed as it is: an object may be as wide as the open hand.
        arrived = (succeeded and goal.close) or at_end or (travel > _MOVED and (still or succeeded))
        self._arrived = arrived
        if status is GoalStatus.ACTIVE:
            if lasted <= OPEN_WIDTH / self._config.speed + _RESULT_S:
                return None
            self._end(goal.close if arrived else None, width)
            return self._fail(goal, f"it has given no result for {lasted:.1f} s")
        if status is GoalStatus.FAILED:
            why = self._driver.goal_error.strip().rstrip(".") or "its goal failed"
            if not still:
                return None
            if goal.close and arrived and not at_end:  # on an object, which a second grasp could drop
                self._end(True, width)
                return self._fail(goal, why)
            arrived = at_end
        elif not arrived:
            why = f"its fingers stayed at {width:.3f} m"
            if not still or lasted < _START_S:
                return None
        if arrived:
            self._end(goal.close, width)
            self._attempts = 0
            return None
        self._end(not goal.close, width)
        return self._fail(goal, f"{why}, {ATTEMPTS} times") if self._attempts >= ATTEMPTS else None

    def _end(self, closed: bool | None, width: float) -> None:
        self._goal = None
        self._reached = None if closed is None else (closed, width)

    def _fail(self, goal: _Goal, why: str) -> Fault:
        self.want(None)
        verb = "close" if goal.close else "open"
        return Fault(Reason.GRIPPER, f"The hand was told to {verb}, but {why}. Check it, and home it if it is empty.")
