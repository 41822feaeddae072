"""A simulator process: serves one `LocalEnv` to the pool that started it."""

import mmap
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from vla_rl.contracts import EnvSpec, InputError, Observation, RunError, Step
from vla_rl.rollout.local import LocalEnv


class SharedFrames:
    """The latest frames of every slot, in a nameless file that the pool and its workers map."""

    def __init__(self, descriptor: int, spec: EnvSpec, slots: int) -> None:
        memory = mmap.mmap(descriptor, self.size(spec, slots))
        self._frames: dict[str, np.ndarray] = {}
        offset = 0
        for role, (height, width) in spec.cameras.items():
            self._frames[role] = np.ndarray((slots, height, width, 3), np.uint8, memory, offset)
            offset += self._frames[role].nbytes

    @staticmethod
    def size(spec: EnvSpec, slots: int) -> int:
        return max(1, sum(slots * height * width * 3 for height, width in spec.cameras.values()))

    def put(self, slots: Sequence[int], observation: Observation) -> Observation:
        """Store the frames, and return the rest."""
        for role, frames in observation.images.items():
            self._frames[role][list(slots)] = frames
        return replace(observation, images={})

    def get(self, slots: Sequence[int]) -> dict[str, np.ndarray]:
        return {role: frames[list(slots)] for role, frames in self._frames.items()}


def serve(connection: Connection, descriptor: int) -> None:
    """Answer `(method, arguments)` with `(error, result)` until the pool hangs up."""
    sys.path[:] = connection.recv()  # a user's own simulator must be importable here too
    config, spec = connection.recv()
    shared = SharedFrames(descriptor, spec, config.slots)
    with LocalEnv(config, spec, config.slots) as env:
        while True:
            method, arguments = connection.recv()
            reply: tuple[Exception | None, Any]
            try:
                result = getattr(env, method)(*arguments)
                if isinstance(result, Observation):
                    result = shared.put(arguments[0], result)
                elif isinstance(result, Step):
                    result = replace(result, observation=shared.put(arguments[0], result.observation))
                reply = None, result
            except (InputError, RunError) as error:
                reply = error, None
            except Exception:
                reply = RunError(f"The simulator failed in {method}:\n{traceback.format_exc()}"), None
            connection.send(reply)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    try:
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
    except (EOFError, ConnectionError):
        sys.exit(0)
