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
from vla_rl.envs.schedule import Schedule
from vla_rl.envs.supervised import Request, SupervisedWorker, Ticket
from vla_rl.envs.worker import SharedFrames, Worker, WorkerLink

if TYPE_CHECKING:
    from vla_rl.envs.config import HostedConfig


@dataclass(eq=False)
class _Call:
    """A request in flight: the workers asked, and where each slot's row is in their joined replies."""

    slots: list[int]
    tickets: list[tuple[SupervisedWorker, Ticket]]
    order: list[int]
    result: Any = None


class WorkerPool(Env):
    """Each worker holds a run of neighbouring slots. Results depend neither on their number nor on their deaths.

    `connect` starts the worker of a number. Without `frames`, its replies carry the frames themselves.
    """

    def __init__(
        self,
        config: HostedConfig,
        workers: int,
        connect: Callable[[int], WorkerLink],
        frames: SharedFrames | None = None,
        holding: ExitStack | None = None,
    ) -> None:
        self.spec, self.slots = config.spec(), config.count_slots()
        self._shared, self._holding = frames, holding or ExitStack()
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
        """Workers on this machine. They share frames through a file without a name, which no crash leaves behind."""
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
        first = Schedule(plan, self.slots, self.spec).assign(range(self.slots))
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
        call = self._call(Request("reset", slots, episodes), film)
        return lambda: self._result(call)

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self._submitted.append(self._call(Request("step", slots, actions, (frames,))))

    def submit_without_final_frames(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self._submitted.append(self._call(Request("step", slots, actions, (frames, False))))

    def wait(self) -> Step:
        return self._result(self._submitted.popleft())

    def video(self, slot: int) -> Video | None:
        return self._result(self._call(Request("video", [slot])))

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return self._result(self._call(Request("expert_actions", slots, None, (imperfection,))))

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return self._result(self._call(Request("landmarks", slots)))

    def close(self) -> None:
        with self._holding:
            for worker in self._workers:
                worker.hang_up()
            for worker in self._workers:
                worker.join()

    def _call(self, request: Request, film: Collection[int] = ()) -> _Call:
        """Send each worker the rows of its own slots."""
        slots = list(request.slots)
        for earlier in [call for call in self._in_flight if not set(call.slots).isdisjoint(slots)]:
            self._result(earlier)  # before its frames are overwritten
        tickets, sent = [], []
        with self._all_or_none():
            for worker in self._workers:
                if rows := [row for row, slot in enumerate(slots) if slot in worker.slots]:
                    first, part = worker.slots.start, request.take(rows)
                    filmed = ({slot - first for slot in part.slots if slot in film},)
                    common = filmed if request.method == "reset" else request.common
                    part = replace(part, slots=[slot - first for slot in part.slots], common=common)
                    tickets.append((worker, worker.send(part)))
                    sent += rows
        self._in_flight.append(call := _Call(slots, tickets, np.argsort(sent).tolist()))
        return call

    def _result(self, call: _Call) -> Any:
        if call in self._in_flight:
            self._in_flight.remove(call)
            with self._all_or_none():
                call.result = self._join(call, [worker.reply(ticket) for worker, ticket in call.tickets])
        return call.result

    def _join(self, call: _Call, replies: list[Any]) -> Any:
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
    def _all_or_none(self) -> Iterator[None]:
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
    """/dev/shm if it has room (containers often give it 64 MiB), else the default temporary folder."""
    if not (Path("/dev/shm").is_dir() and os.access("/dev/shm", os.W_OK)):
        return None
    usage = os.statvfs("/dev/shm")
    return "/dev/shm" if usage.f_bavail * usage.f_frsize > 2 * size else None
