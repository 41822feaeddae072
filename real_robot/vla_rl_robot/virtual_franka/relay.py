"""Connecting the bridge to the virtual Franka: directly, by `ChannelDriver`, or through a ROS node's process."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl.process import Channel
from vla_rl_robot.driver import Driver, GoalStatus, Stiffness
from vla_rl_robot.safety import ArmState, Space
from vla_rl_robot.settings import FrankaSettings


class ChannelDriver(Driver):
    """The driver of `robot=virtual`. As under ROS 2, inactive hardware or an inactive controller is a reflex."""

    def __init__(self, say: Callable[[str], None], channel: Channel, config: FrankaSettings) -> None:
        super().__init__(say)
        self._channel, self._config = channel, config
        self._kind = "pose" if config.action.commanded is Space.POSE else "joints"
        self._hardware = self._controller = True
        self._awaited: str | None = None  # by a recovery that is under way: the "hardware", then the "controller"
        self._goals = 0

    def refresh(self) -> None:
        with suppress(EOFError, OSError):  # the state goes stale, as that of a real arm would
            while self._channel.waiting():
                self.take(*self._channel.receive())

    def take(self, kind: str, *values: Any) -> None:
        """Take a message from the arm. `kind` names a method of `VirtualNode`."""
        if kind == "publish":
            state, self.width, frames = values
            self.frames = {**self.frames, **frames}
            self._take_state(state)
        elif kind == "publish_lifecycle":
            self._hardware, self._controller, _ = values
            if self._awaited == "controller" and (self._controller or not self._hardware):
                self._awaited = None
        elif kind == "publish_result":
            number, error = values
            if number == self._goals:
                self.goal, self.goal_error = GoalStatus.FAILED if error else GoalStatus.SUCCEEDED, error
        elif kind == "publish_word":
            self.say(*values)
        else:
            (self.twist,) = values

    def command(self, values: np.ndarray, holding: bool) -> None:
        if self._hardware and self._controller:  # CRISP would keep it for its activation
            self._send(self._kind, values)

    def grip(self, close: bool) -> None:
        if self._config.scene.hand == "crisp_adapter":
            self._send("grip", close)
        else:
            self._goals, self.goal, self.goal_error = self._goals + 1, GoalStatus.ACTIVE, ""
            self._send("goal", (self._goals, close, self._config.gripper.speed, self._config.gripper.force))

    def set_stiffness(self, stiffness: Stiffness) -> None:
        self._send("stiffness", stiffness)

    def recover(self) -> None:
        if self._hardware and self._controller:
            self._send("recover", None)
        elif self._awaited is None:
            self._awaited = "hardware"
            self._send("controller", False)
            self._send("recover", None)
            self._send("hardware", True)

    def close(self) -> None:
        self._channel.close()

    def _take_state(self, state: ArmState | None) -> None:
        if self._awaited == "hardware" and self._hardware and not self._controller and state is not None:
            self._awaited = "controller"
            self._send(self._kind, state.pose if self._kind == "pose" else state.joints)
            self._send("controller", True)
        if not self._hardware or state is None:
            state = self.state
        if state is not None and not (self._hardware and self._controller):
            state = replace(state, reflex=True)
        self.state = state

    def _send(self, kind: str, value: Any) -> None:
        with suppress(OSError):
            self._channel.send((kind, value))


def serve(descriptor: int, virtual_arm: int) -> None:
    """Run the virtual Franka's ROS node, under `robot.python`."""
    parent, arm = Channel(descriptor), Channel(virtual_arm)
    (config,) = parent.receive()

    def send(kind: str, value: Any) -> None:
        with suppress(OSError):
            arm.send((kind, value))

    try:
        node = config.node(send)
    except (InputError, RunError) as error:
        parent.send((error, None))
        return
    with closing(node), suppress(EOFError, ConnectionError):
        parent.send((None, None))
        while parent.connection not in wait([parent.connection, arm.connection]):
            method, *values = arm.receive()
            getattr(node, method)(*values)
