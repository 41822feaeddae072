"""The Franka Hand, whose every call blocks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from vla_rl.contracts import InputError
from vla_rl_robot.direct.device import Device
from vla_rl_robot.direct.settings import DirectSettings
from vla_rl_robot.driver import OPEN_WIDTH, GoalStatus

_POLL_S = 0.01
_RETRY_S = 0.1


class Hand(Device):
    """A goal waits for the one before it, unless another replaces it. `report` gets the latest one's outcome."""

    def __init__(self, franky: Any, config: DirectSettings, report: Callable[[GoalStatus, str], None]) -> None:
        super().__init__("The hand")
        self._config, self._report = config.gripper, report
        try:
            self._gripper = franky.Gripper(config.host)
            state = self._gripper.state
        except Exception as error:  # franky's have no common base
            raise InputError(
                f"No connection to the Franka Hand at {config.host} ({str(error).strip()}). Check that it is "
                "mounted and is Desk's end effector, that no other program uses it, and that no firewall drops UDP."
            ) from error
        if state.max_width <= 0:
            raise InputError("The Franka Hand does not know its stroke. Empty it, and home it in Desk.")
        self._open = min(state.max_width, OPEN_WIDTH)
        self.width: float = state.width
        self.silent = False  # libfranka has given up waiting for its state
        self._waiting: bool | None = None  # to close
        self._goals = 0
        self._lock = threading.Lock()  # over those two and `report`, and never held while the hand is asked
        self._start(self._watch)
        self._start(self._obey)

    def grip(self, close: bool) -> None:
        with self._lock:
            self._waiting, self._goals = close, self._goals + 1
            self._report(GoalStatus.ACTIVE, "")

    def drop_waiting_goal(self) -> None:
        """One that has begun finishes: stopping the hand would let go of what it holds."""
        with self._lock:
            if self._waiting is not None:
                self._waiting = None
                self._report(GoalStatus.FAILED, "The arm was held before the goal began.")

    def _watch(self) -> None:
        while not self._closing.is_set():
            try:
                self.width, self.silent = self._gripper.width, False  # waits for the next state
            except Exception as error:
                self.silent = True
                self._tell(f"No state ({error}).")
                self._closing.wait(_RETRY_S)

    def _obey(self) -> None:
        while not self._closing.wait(_POLL_S):
            with self._lock:
                close, self._waiting, number = self._waiting, None, self._goals
            if close is not None:
                error = self._execute(close)
                with self._lock:
                    if number == self._goals:
                        self._report(GoalStatus.FAILED if error else GoalStatus.SUCCEEDED, error)

    def _execute(self, close: bool) -> str:
        """Returns the error, or "" for success."""
        speed = self._config.speed
        try:
            if close:  # the hand keeps up its force only on an object that is as wide as expected: allow any
                succeeded = self._gripper.grasp(0.0, speed, self._config.force, OPEN_WIDTH, OPEN_WIDTH)
            else:
                succeeded = self._gripper.move(self._open, speed)
        except Exception as error:
            return str(error).strip() or repr(error)
        return "" if succeeded else "The hand reports that it did not succeed."
