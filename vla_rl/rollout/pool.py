"""An environment of `World`s spread over worker processes."""

import os
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import Env, Episode, Observation, RunError, Step, Video, WorldConfig
from vla_rl.rollout.worker import SharedFrames

# Workers already fill the cores; threads inside them only compete.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "LP_NUM_THREADS"), "1"
)


class _Worker:
    """One process. A fresh interpreter, so it inherits neither torch nor the user's main script."""

    def __init__(self, number: int, frames: int, environment: dict[str, str], timeout_s: float) -> None:
        self._number, self._timeout_s = number, timeout_s
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "vla_rl.rollout.worker", str(theirs.fileno()), str(frames)],
                pass_fds=(theirs.fileno(), frames),
                stdin=subprocess.DEVNULL,
                env=environment,
            )
        self._connection = Connection(ours.detach())

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError as error:
            raise self._died() from error

    def receive(self) -> Any:
        if not self._connection.poll(self._timeout_s):
            self._process.kill()
            raise RunError(
                f"Simulator worker {self._number} was silent for {self._timeout_s:g} s and was stopped. "
                "If the simulator is only slow, raise sim.timeout_s."
            )
        try:
            error, result = self._connection.recv()
        except (EOFError, OSError) as cause:
            raise self._died() from cause
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        self._connection.close()

    def join(self) -> int:
        try:
            return self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _died(self) -> RunError:
        return RunError(
            f"Simulator worker {self._number} died with status {self.join()}. Status -9 usually means "
            "that memory ran out: lower sim.slots. sim.workers=0 shows a crash in this process."
        )


@dataclass(frozen=True)
class _Call:
    """A request in flight: the workers asked, and where each slot's row is in their joined replies."""

    slots: list[int]
    workers: list[_Worker]
    order: list[int]

    def replies(self) -> list[Any]:
        return [worker.receive() for worker in self.workers]

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[self.order]


class WorkerPool(Env):
    """Slot s lives in worker s mod `workers`. Results never depend on the number of workers."""

    def __init__(self, config: WorldConfig, workers: int) -> None:
        self.spec, self.slots = config.spec(), config.slots
        self._submitted: deque[_Call] = deque()
        self._finished: deque[Step] = deque()
        environment = {**os.environ, **_ONE_THREAD, **config.worker_environment()}
        with tempfile.TemporaryFile(dir=_memory_folder(SharedFrames.size(self.spec, self.slots))) as file:
            file.truncate(SharedFrames.size(self.spec, self.slots))
            self._shared = SharedFrames(file.fileno(), self.spec, self.slots)
            self._workers = [_Worker(n, file.fileno(), environment, config.timeout_s) for n in range(workers)]
        for worker in self._workers:
            worker.send(sys.path)
            worker.send((config, self.spec))

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        self._drain()
        call = self._call("reset", slots, episodes, set(film))
        return self._observation(call, call.replies())

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self._drain()  # a worker that is writing a large reply cannot also read a large request
        self._submitted.append(self._call("step", slots, actions, frames))

    def wait(self) -> Step:
        self._drain()
        return self._finished.popleft()

    def video(self, slot: int) -> Video | None:
        self._drain()
        worker = self._workers[slot % len(self._workers)]
        worker.send(("video", (slot,)))
        return worker.receive()

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        self._drain()
        call = self._call("expert_actions", slots, None, imperfection)
        return call.join(call.replies())

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        self._drain()
        call = self._call("landmarks", slots, None)
        return call.join(call.replies())

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        for worker in self._workers:
            worker.join()

    def _call(self, method: str, slots: Sequence[int], per_slot: Any, *common: object) -> _Call:
        """Send each worker its own slots, their rows of `per_slot` if given, and `common`."""
        asked, sent = [], []
        for number, worker in enumerate(self._workers):
            rows = [row for row, slot in enumerate(slots) if slot % len(self._workers) == number]
            if not rows:
                continue
            arguments: list[object] = [[slots[row] for row in rows]]
            if per_slot is not None:
                is_array = isinstance(per_slot, np.ndarray)
                arguments.append(per_slot[rows] if is_array else [per_slot[row] for row in rows])
            worker.send((method, (*arguments, *common)))
            asked.append(worker)
            sent += rows
        return _Call(list(slots), asked, np.argsort(sent).tolist())

    def _drain(self) -> None:
        """Receive the submitted step, since a worker answers in order."""
        while self._submitted:
            call = self._submitted.popleft()
            steps: list[Step] = call.replies()
            trails = [trail for step in steps for trail in step.trails]
            arrays = ("rewards", "actions", "steps", "success", "terminated", "truncated")
            self._finished.append(
                Step(
                    observation=self._observation(call, [step.observation for step in steps]),
                    trails=tuple(trails[row] for row in call.order) if trails else (),
                    **{name: call.join([getattr(step, name) for step in steps]) for name in arrays},
                )
            )

    def _observation(self, call: _Call, parts: Sequence[Observation]) -> Observation:
        return replace(Observation.concat(parts).take(call.order), images=self._shared.get(call.slots))


def _memory_folder(size: int) -> str | None:
    """/dev/shm if it has room (containers often give it 64 MiB), else the default temporary folder."""
    if not (Path("/dev/shm").is_dir() and os.access("/dev/shm", os.W_OK)):
        return None
    usage = os.statvfs("/dev/shm")
    return "/dev/shm" if usage.f_bavail * usage.f_frsize > 2 * size else None
