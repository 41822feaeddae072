"""The virtual arm's process, which keeps it in step with the wall clock."""

import queue
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from vla_rl_robot.channel import Channel
from vla_rl_robot.virtual_franka.arm import TICK_S, VirtualArm

_MOST_BEHIND_S = 0.2  # on a busier machine, simulated time runs slow
_BACKLOG = 64  # messages; a real arm does not wait for its listeners either


def serve(descriptor: int, listener: int) -> None:
    parent, other = Channel(descriptor), Channel(listener)
    outgoing: queue.Queue[tuple[Any, ...]] = queue.Queue()

    def send(kind: str, *values: Any) -> None:
        if outgoing.qsize() < _BACKLOG or kind == "publish_result":  # a result is not repeated
            outgoing.put((kind, *values))

    def forward() -> None:
        with suppress(OSError):
            while True:
                other.send(*outgoing.get())

    (config,) = parent.receive()
    arm = VirtualArm(config, send)
    threading.Thread(target=forward, daemon=True).start()
    parent.send(None, None)
    links, due = [parent.connection, other.connection], time.monotonic()
    with suppress(EOFError, ConnectionError):
        while True:
            ready = wait(links, max(due - time.monotonic(), 0.0))
            if parent.connection in ready:
                method, *arguments = parent.receive()
                parent.send(None, getattr(arm, method)(*arguments))
            if other.connection in ready:
                try:
                    arm.receive(*other.receive())
                except (EOFError, OSError):  # the arm outlives a dead bridge
                    links.remove(other.connection)
            elif (now := time.monotonic()) >= due:
                arm.tick(now)
                due = max(due + TICK_S, now - _MOST_BEHIND_S)
