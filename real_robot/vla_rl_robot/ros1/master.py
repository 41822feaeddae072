"""A rehearsal's own ROS master. Like every child, it ends with its channel, even if the parent is killed."""

from __future__ import annotations

from contextlib import suppress

from vla_rl.contracts import InputError
from vla_rl_robot.channel import Channel


def serve(descriptor: int) -> None:
    """Answers every question with the master's address."""
    parent = Channel(descriptor)
    (config,) = parent.receive()
    try:
        master = config.master()
    except InputError as error:
        parent.send(error, None)
        return
    master.start()
    with suppress(EOFError, OSError):
        while True:
            parent.send(None, master.uri)
            parent.receive()
    master.stop()
