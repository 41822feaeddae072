"""A simulator process: answers the trainer that started it."""

from __future__ import annotations

import contextlib
import mmap
import os
import queue
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import Env, EnvSpec, Episode, InputError, Observation, RunError, Step
from vla_rl.contracts.hosted import HostedConfig
from vla_rl.rollout.messages import decode, encode
from vla_rl.streams import outliving_readers

_GRACE_S = 5.0  # to end by itself once the trainer has gone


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
        for role, frames in observation.on_host().images.items():
            self._frames[role][list(slots)] = frames
        return replace(observation, images={})

    def get(self, slots: Sequence[int]) -> dict[str, np.ndarray]:
        return {role: frames[list(slots)] for role, frames in self._frames.items()}


class _Host:
    """What the trainer may ask for. Slots are numbered from this worker's first."""

    _env: Env

    def __init__(self, frames: int, stack: contextlib.ExitStack) -> None:
        self._descriptor, self._stack = frames, stack

    def ask(self, config: HostedConfig, method: str) -> Any:
        return getattr(config, method)()

    def start(self, config: HostedConfig, slots: range) -> None:
        self._slots = slots
        shares = self._descriptor >= 0
        self._shared = SharedFrames(self._descriptor, config.spec(), config._count_slots()) if shares else None
        self._env = self._stack.enter_context(config._host(len(slots)))

    def reset(self, slots: list[int], episodes: Sequence[Episode], film: Collection[int]) -> Observation:
        return self._share(slots, self._env.reset(slots, episodes, film))

    def step(self, slots: list[int], actions: np.ndarray, frames: int, final_frames: bool = True) -> Step:
        submit = self._env.submit if final_frames else self._env._submit_without_final_frames
        submit(slots, actions, frames)
        step = self._env.wait()
        trails = tuple(trail.on_host() for trail in step.trails)
        return replace(step, observation=self._share(slots, step.observation), trails=trails)

    def video(self, slots: list[int]) -> Any:
        return self._env.video(slots[0])

    def expert_actions(self, slots: list[int], imperfection: float) -> np.ndarray:
        return self._env.expert_actions(slots, imperfection)

    def landmarks(self, slots: list[int]) -> np.ndarray:
        return self._env.landmarks(slots)

    def _share(self, slots: list[int], observation: Observation) -> Observation:
        if self._shared is None:
            return observation.on_host()
        return self._shared.put([self._slots[slot] for slot in slots], observation)


def serve(descriptor: int, frames: int) -> None:
    """Answer `(method, arguments)` with `(error, result, resident bytes)` until the trainer hangs up."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # they are sent to all, and the trainer needs us a little longer
        signal.signal(number, lambda *_: None)
    connection = Connection(descriptor)
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    with outliving_readers(), contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
        host = _Host(frames, stack)
        for request in iter(requests.get, None):
            connection.send_bytes(_answer(host, request))


def _listen(connection: Connection, requests: queue.SimpleQueue[bytes | None]) -> None:
    """Apart from the answers, so that a large request and a large reply never wait for each other."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(connection.recv_bytes())
    requests.put(None)
    time.sleep(_GRACE_S)
    os._exit(1)  # the simulator hangs, and the trainer may not be there to stop it


def _resident() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS gives the peak, in bytes


def _answer(host: _Host, request: bytes) -> bytes:
    method = "reading its settings"
    error: Exception
    try:
        method, arguments = decode(request)
        return encode((None, getattr(host, method)(*arguments), _resident()))
    except (InputError, RunError) as refusal:
        error = refusal
    except ModuleNotFoundError as missing:
        error = InputError(
            f"The simulator needs the module {missing.name}, which {sys.executable} lacks. Install it there, or "
            "name another interpreter with sim.python=PATH."
        )
    except Exception:
        error = RunError(f"The simulator failed in {method}:\n{traceback.format_exc()}")
    return encode((error, None, _resident()))
