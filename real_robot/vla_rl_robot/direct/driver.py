"""The driver of `robot=franka_direct`, which joins the arm, the hand and the cameras."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import InputError
from vla_rl_robot.direct.devices import FrankyArm, FrankyHand, import_library, open_camera
from vla_rl_robot.direct.settings import DirectSettings
from vla_rl_robot.driver import Driver, GoalStatus, Stiffness

_SILENT_HAND = "The Franka Hand has fallen silent. Check its cable, and start again."


@dataclass
class FrankaDirectConfig(DirectSettings):
    def connect(self, say: Callable[[str], None]) -> Driver:
        return DirectDriver(self, say)


class DirectDriver(Driver):
    def __init__(self, config: DirectSettings, say: Callable[[str], None]) -> None:
        super().__init__(say)
        franky = import_library("franky", "robot=franka_direct")
        if not hasattr(franky, "PostureTask"):
            raise InputError("robot=franka_direct needs franky-control 2, as in the 'robot' extra. Upgrade it.")
        with ExitStack() as stack:
            self._cameras = {
                role: stack.enter_context(closing(open_camera(role, camera.source, config.capture)))
                for role, camera in config.sources().items()
            }
            self._arm = stack.enter_context(closing(FrankyArm(franky, config)))
            self._hand = stack.enter_context(closing(FrankyHand(franky, config, self._report_goal)))
            self._stack = stack.pop_all()

    def refresh(self) -> None:
        self.state, self.width, self.following = self._arm.state, self._hand.width, self._arm.in_control
        self.unavailable = _SILENT_HAND if self._hand.silent else None
        self.frames = {role: camera.frame for role, camera in self._cameras.items() if camera.frame is not None}

    def command(self, values: np.ndarray, holding: bool) -> None:
        self._arm.command(values, holding)
        if holding:
            self._hand.drop_waiting_goal()

    def grip(self, close: bool) -> None:
        self._hand.grip(close)

    def set_stiffness(self, stiffness: Stiffness) -> None:
        self._arm.set_stiffness(stiffness)

    def recover(self) -> None:
        self._arm.recover()

    def close(self) -> None:
        self._arm.close()  # before anything that could take long
        self._stack.close()

    def _report_goal(self, status: GoalStatus, error: str) -> None:
        self.goal_error = error  # first, since the tick reads it once it sees the status
        self.goal = status
