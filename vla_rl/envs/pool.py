"""An environment whose slots are spread over worker processes."""

from __future__ import annotations

import os
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import Env, Episode, EpisodeLost, Observation, Step, Video
from vla_rl.envs.schedule import SlotSchedule
from vla_rl.envs.supervised import PendingRequest, SupervisedWorker, WorkerRequest
from vla_rl.envs.worker import SharedFrames, Worker, WorkerLink

if TYPE_CHECKING:
    from vla_rl.envs.config import HostedConfig


@dataclass(eq=False)
class _Call:
    """A call in flight: each worker's pending request, and the row of each slot in their joined replies."""

    slots: list[int]
    requests: list[tuple[SupervisedWorker, PendingRequest]]
    order: list[int]
    result: Any = None


class WorkerPool(Env):
    """Each worker holds a range of slots. Results depend neither on the number of workers nor on their deaths.

    Args:
        connect: starts the worker with this number.
        frames: memory that the workers write their frames to. Without it, their replies carry the frames.
        resources: closed with the pool.
    """

    def __init__(
        self,
        config: HostedConfig,
        workers: int,
        connect: Callable[[int], WorkerLink],
        frames: SharedFrames | None = None,
        resources: ExitStack | None = None,
    ) -> None:
        self.spec, self.slots = config.spec(), config.count_slots()
        self._shared, self._resources = frames, resources or ExitStack()
        self._in_flight: list[_Call] = []
        self._submitted: deque[_Call] = deque()
        self._workers: list[SupervisedWorker] = []
        try:
            for number, ends in enumerate(pairwise(self.slots * n // workers for n in range(workers + 1))):
                self._workers.append(SupervisedWorker(number, config, range(*ends), connect))
            for worker in self._workers:
                worker.await_start()  # a simulator that cannot start says so before any weights load
        except BaseException:
            self.close()
            raise

    @classmethod
    def here(cls, config: HostedConfig, workers: int, python: str | None, variables: Mapping[str, str]) -> WorkerPool:
        """Start workers on this machine. They share frames through a nameless file, which no crash leaves behind."""
        spec, slots = config.spec(), config.count_slots()
        size = SharedFrames.size(spec, slots)
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=_memory_folder(size)))
            file.truncate(size)
            frames = SharedFrames(file.fileno(), spec, slots)

            def connect(number: int) -> WorkerLink:
                return Worker(number, config, python, variables, file.fileno())

            return cls(config, workers, connect, frames, stack.pop_all())

    @property
    def restarts(self) -> int:
        return sum(worker.restarts for worker in self._workers)

    def warm_up(self, plan: Sequence[Episode]) -> None:
        """Have the workers build the tasks that `plan` begins with, while the caller does something else."""
        first = SlotSchedule(plan, self.slots, self.spec).assign(range(self.slots))
        once = {
            (worker, plan[number].suite, plan[number].task): (slot, plan[number])
            for slot, number in first
            for worker in self._workers
            if slot in worker.slots
        }
        self.begin_reset([slot for slot, _ in once.values()], [episode for _, episode in once.values()])

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        return self.begin_reset(slots, episodes, film)()

    def begin_reset(
        self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()
    ) -> Callable[[], Observation]:
        call = self._call(WorkerRequest("reset", slots, episodes), film)
        return lambda: self._result(call)

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self._submitted.append(self._call(WorkerRequest("step", slots, actions, (frames,))))

    def submit_without_final_frames(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self._submitted.append(self._call(WorkerRequest("step", slots, actions, (frames, False))))

    def wait(self) -> Step:
        return self._result(self._submitted.popleft())

    def video(self, slot: int) -> Video | None:
        return self._result(self._call(WorkerRequest("video", [slot])))

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return self._result(self._call(WorkerRequest("expert_actions", slots, None, (imperfection,))))

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return self._result(self._call(WorkerRequest("landmarks", slots)))

    def close(self) -> None:
        with self._resources:
            for worker in self._workers:
                worker.hang_up()
            for worker in self._workers:
                worker.join()

    def _call(self, request: WorkerRequest, film: Collection[int] = ()) -> _Call:
        """Send each worker the rows of its own slots."""
        slots = list(request.slots)
        for earlier in [call for call in self._in_flight if not set(call.slots).isdisjoint(slots)]:
            self._result(earlier)  # before its frames are overwritten
        requests, sent = [], []
        with self._losing_all_episodes():
            for worker in self._workers:
                if rows := [row for row, slot in enumerate(slots) if slot in worker.slots]:
                    first, part = worker.slots.start, request.take(rows)
                    filmed = ({slot - first for slot in part.slots if slot in film},)
                    common = filmed if request.method == "reset" else request.common
                    part = replace(part, slots=[slot - first for slot in part.slots], common=common)
                    requests.append((worker, worker.send(part)))
                    sent += rows
        self._in_flight.append(call := _Call(slots, requests, np.argsort(sent).tolist()))
        return call

    def _result(self, call: _Call) -> Any:
        if call in self._in_flight:
            self._in_flight.remove(call)
            with self._losing_all_episodes():
                call.result = self._join(call, [worker.reply(pending) for worker, pending in call.requests])
        return call.result

    def _join(self, call: _Call, replies: list[Any]) -> Any:
        """Join the workers' replies into one, with its rows in the order of the call's slots."""
        if isinstance(replies[0], np.ndarray):
            return np.concatenate(replies)[call.order]
        if isinstance(replies[0], Observation):
            joined = Observation.concat(replies).take(call.order)
            return replace(joined, images=self._shared.get(call.slots)) if self._shared else joined
        if isinstance(replies[0], Step):
            names = "observation", "rewards", "actions", "steps", "success", "terminated", "truncated", "diverged"
            parts = {name: self._join(call, [getattr(step, name) for step in replies]) for name in names}
            if all(step.env_rewards is not None for step in replies):
                parts["env_rewards"] = self._join(call, [step.env_rewards for step in replies])
            trails = [trail for step in replies for trail in step.trails]
            return Step(trails=tuple(trails[row] for row in call.order) if trails else (), **parts)
        return replies[0]

    @contextmanager
    def _losing_all_episodes(self) -> Iterator[None]:
        """If one worker's episodes are lost, all are given up, so that the caller need not tell which."""
        try:
            yield
        except EpisodeLost:
            self._in_flight.clear()
            self._submitted.clear()
            for worker in self._workers:
                worker.abandon()
            raise


def _memory_folder(size: int) -> str | None:
    """Return /dev/shm if it has room (containers often give it 64 MiB), or None for the usual temporary folder."""
    if not (Path("/dev/shm").is_dir() and os.access("/dev/shm", os.W_OK)):
        return None
    usage = os.statvfs("/dev/shm")
    return "/dev/shm" if usage.f_bavail * usage.f_frsize > 2 * size else None
