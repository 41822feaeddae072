"""A simulator's worker process, and the trainer's end of the connection to it."""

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
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import Env, EnvSpec, Episode, InputError, Observation, RunError, Step
from vla_rl.process import ONE_THREAD, Channel, ChildProcess, decode, encode
from vla_rl.streams import ignore_output_errors

if TYPE_CHECKING:
    from vla_rl.envs.config import HostedConfig

_GRACE_S = 5.0  # how long a worker has to end by itself once the trainer has gone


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
        """Store the frames of `observation`, and return it without them."""
        for role, frames in observation.on_host().images.items():
            self._frames[role][list(slots)] = frames
        return replace(observation, images={})

    def get(self, slots: Sequence[int]) -> dict[str, np.ndarray]:
        return {role: frames[list(slots)] for role, frames in self._frames.items()}


class _Handler:
    """The methods that the trainer may call in a worker. Slots are numbered from this worker's first."""

    _env: Env

    def __init__(self, frames: int, stack: contextlib.ExitStack) -> None:
        self._descriptor, self._stack = frames, stack

    def ask(self, config: HostedConfig, method: str) -> Any:
        return getattr(config, method)()

    def start(self, config: HostedConfig, slots: range) -> None:
        self._slots = slots
        shares = self._descriptor >= 0
        self._shared = SharedFrames(self._descriptor, config.spec(), config.count_slots()) if shares else None
        self._env = self._stack.enter_context(config.open_in_process(len(slots)))

    def reset(self, slots: list[int], episodes: Sequence[Episode], film: Collection[int]) -> Observation:
        return self._share(slots, self._env.reset(slots, episodes, film))

    def step(self, slots: list[int], actions: np.ndarray, frames: int, final_frames: bool = True) -> Step:
        submit = self._env.submit if final_frames else self._env.submit_without_final_frames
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
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals all, but the trainer still needs us
    channel = Channel(descriptor)
    requests: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, requests), daemon=True).start()
    with ignore_output_errors(), contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
        handler = _Handler(frames, stack)
        for request in iter(requests.get, None):
            channel.send_encoded(_answer(handler, request))


def _listen(channel: Channel, requests: queue.SimpleQueue[list[bytes] | None]) -> None:
    """Receive requests in a thread, so that a large request and a large reply never wait for each other."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(channel.receive_encoded())
    requests.put(None)
    time.sleep(_GRACE_S)
    os._exit(1)  # the simulator hangs, and the trainer may not be there to stop it


def _resident() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS gives the peak, in bytes


def _answer(handler: _Handler, request: list[bytes]) -> list[bytes]:
    method = "reading its settings"
    error: Exception
    try:
        method, arguments = decode(request)
        return encode((None, getattr(handler, method)(*arguments), _resident()))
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


class WorkerLost(RunError):
    """A worker has died or frozen. Another may take its place."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}".strip()


class WorkerLink(ABC):
    """The trainer's connection to a worker, which answers requests in order. Any number may be pending."""

    resident = 0  # the worker's resident memory in bytes, as of its latest answer

    @abstractmethod
    def send(self, method: str, *arguments: object) -> None:
        """Send a request. If the worker is lost, `receive` reports it, and this does not."""

    @abstractmethod
    def receive(self) -> Any:
        """Return the oldest answer. Raises what the simulator raised, or `WorkerLost`."""

    @abstractmethod
    def hang_up(self) -> None:
        """Tell the worker to end."""

    @abstractmethod
    def join(self) -> object:
        """Wait briefly for the worker to end, and then kill it."""


class Worker(WorkerLink):
    """A worker in a child process on this machine. `frames` is the descriptor of the `SharedFrames`, or -1."""

    def __init__(
        self, number: int, config: HostedConfig, python: str | None, variables: Mapping[str, str], frames: int = -1
    ) -> None:
        self._number, self._timeout_s, self._python = number, config.timeout_s, python
        self._answered = self._silent = False
        lend = config.source_packages()
        try:
            self._process = ChildProcess(f"{__name__}:serve", python, lend, {**ONE_THREAD, **variables}, [frames])
        except OSError as error:
            if python is None:
                raise
            raise InputError(f"sim.python={python} could not be started: {error.strerror}.") from error
        self._channel = self._process.channel
        self._channel.set_timeout(config.timeout_s)

    def send(self, method: str, *arguments: object) -> None:
        try:
            self._channel.send((method, arguments))
        except OSError as error:
            self._stop_if_silent(error)

    def receive(self) -> Any:
        try:
            error, result, self.resident = self._channel.receive()
        except (EOFError, OSError) as cause:
            self._stop_if_silent(cause)
            raise self._lost() from cause
        self._answered = True
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        self._channel.close()

    def join(self) -> int:
        return self._process.join()

    def _stop_if_silent(self, error: Exception) -> None:
        if isinstance(error, TimeoutError):
            self._silent = True
            self._process.kill()

    def _lost(self) -> Exception:
        status, name = self.join(), f"Simulator worker {self._number} (process {self._process.pid})"
        if self._silent:
            advice = "If the simulator is only slow, raise sim.timeout_s."
            return WorkerLost(f"{name} was silent for {self._timeout_s:g} s and was stopped.", advice)
        if self._python is not None and not self._answered and status >= 0:
            return InputError(
                f"sim.python={self._python} ended with status {status} before it answered. It must be Python 3.8 "
                "or newer, with NumPy and the simulator installed."
            )
        crash = "" if self._python else " sim.workers=0 shows a crash in this process."
        advice = f"Status -9 usually means that memory ran out: lower sim.slots.{crash}"
        return WorkerLost(f"{name} died with status {status}.", advice)


def ask_once(config: HostedConfig, method: str, python: str | None) -> Any:
    """Return the result of `config.method()` from a new process under `python` (None: this one), or time out."""
    worker = Worker(0, config, python, {})
    try:
        worker.send("ask", config, method)
        return worker.receive()
    finally:
        worker.hang_up()
        worker.join()
