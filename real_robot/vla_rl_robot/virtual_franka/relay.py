"""The two things that may hold the virtual arm's socket: a ROS node, or the bridge itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_robot.channel import Channel
from vla_rl_robot.driver import Driver
from vla_rl_robot.safety import Space


class ChannelDriver(Driver):
    def __init__(self, say: Callable[[str], None], channel: Channel, space: Space) -> None:
        super().__init__(say)
        self._channel, self._kind = channel, "pose" if space is Space.POSE else "joints"

    def refresh(self) -> None:
        with suppress(EOFError, OSError):  # the state goes stale, as that of a real arm would
            while self._channel.waiting():
                self.take(*self._channel.receive())

    def take(self, kind: str, *values: Any) -> None:
        if kind == "publish":
            state, self.width, frames = values
            self.state, self.frames = state or self.state, {**self.frames, **frames}
        elif kind == "publish_word":
            self.say(*values)
        else:
            (self.twist,) = values

    def command(self, values: np.ndarray, holding: bool) -> None:
        self._send(self._kind, values)

    def grip(self, close: bool) -> None:
        self._send("grip", close)

    def recover(self) -> None:
        self._send("recover", None)

    def close(self) -> None:
        self._channel.connection.close()

    def _send(self, kind: str, value: Any) -> None:
        with suppress(OSError):
            self._channel.send(kind, value)


def serve(descriptor: int, virtual_arm: int) -> None:
    """The node's process, under the middleware's own Python."""
    parent, arm = Channel(descriptor), Channel(virtual_arm)
    (config,) = parent.receive()

    def send(kind: str, value: Any) -> None:
        with suppress(OSError):
            arm.send(kind, value)

    try:
        node = config.node(send)
    except (InputError, RunError) as error:
        parent.send(error, None)
        return
    with closing(node), suppress(EOFError, ConnectionError):
        parent.send(None, None)
        while parent.connection not in wait([parent.connection, arm.connection]):
            method, *values = arm.receive()
            getattr(node, method)(*values)
