"""Replace a simulator's worker when it dies, freezes or grows, without its caller noticing."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import EpisodeLost, InputError, Observation, RunError, Step
from vla_rl.envs.worker import WorkerLink, WorkerLost

if TYPE_CHECKING:
    from vla_rl.envs.config import HostedConfig

_log = logging.getLogger("vla_rl")


@dataclass(frozen=True)
class WorkerRequest:
    """A call of one of a worker's methods, for some of its slots."""

    method: str
    slots: Sequence[int]  # numbered from the worker's first
    rows: Any = None  # an array or a list, with an entry for each slot
    common: tuple[object, ...] = ()  # further arguments, which hold for all the slots

    def arguments(self) -> tuple[object, ...]:
        rows = () if self.rows is None else (self.rows,)
        return list(self.slots), *rows, *self.common

    def take(self, rows: list[int]) -> WorkerRequest:
        kept = self.rows
        if kept is not None:
            kept = kept[rows] if isinstance(kept, np.ndarray) else [kept[row] for row in rows]
        return replace(self, slots=[self.slots[row] for row in rows], rows=kept)


@dataclass(frozen=True)
class LoggedRequest:
    request: WorkerRequest
    trace: Mapping[str, np.ndarray]  # what `_trace` kept of the reply

    def repeats_in(self, reply: Any) -> bool:
        """Return whether `reply` shows the logged state again. Without any state, it counts as different."""
        if isinstance(reply, Observation) and not reply.state:
            return False
        again = _trace(reply)
        return all(np.array_equal(values, again[name], equal_nan=True) for name, values in self.trace.items())


class RequestLog:
    """The requests of the running episodes, to replay in a new worker. A filmed episode stays until its slot resets."""

    def __init__(self) -> None:
        self._numbers = count()
        # For each slot: (the request's number, the request, the slot's row in it).
        self._slots: dict[int, list[tuple[int, LoggedRequest, int]]] = {}
        self._filmed: set[int] = set()

    def note(self, request: WorkerRequest, reply: Any) -> None:
        """Log a request that has been answered. For a reset, `common[0]` holds the slots that are filmed."""
        if request.method == "reset":
            self.forget(request.slots)
            self._slots |= {slot: [] for slot in request.slots}
            self._filmed |= set(request.common[0])  # type: ignore[call-overload]
        elif request.method not in ("step", "expert_actions"):  # an expert may have a memory
            return
        number, entry = next(self._numbers), LoggedRequest(request, _trace(reply))
        for row, slot in enumerate(request.slots):
            if slot in self._slots:
                self._slots[slot].append((number, entry, row))
        if isinstance(reply, Step):
            self.forget([*{request.slots[row] for row in np.flatnonzero(ended(reply)).tolist()} - self._filmed])

    def forget(self, slots: Sequence[int] | None = None) -> None:
        for slot in list(self._slots) if slots is None else slots:
            self._slots.pop(slot, None)
            self._filmed.discard(slot)

    def replay(self) -> Iterator[LoggedRequest]:
        """Yield the requests in their original order and batches, which a `WorldBatch` needs to repeat itself."""
        entries, rows = {}, defaultdict(list)
        for notes in self._slots.values():
            for number, entry, row in notes:
                entries[number] = entry
                rows[number].append(row)
        for number, entry in sorted(entries.items()):
            kept = sorted(rows[number])
            yield LoggedRequest(entry.request.take(kept), {name: values[kept] for name, values in entry.trace.items()})


def ended(step: Step) -> np.ndarray:
    return step.terminated | step.truncated


def _trace(reply: Any) -> dict[str, np.ndarray]:
    """Return what a replay must reproduce of `reply`: the state and, for a step, which episodes ended."""
    if isinstance(reply, Step):
        return _trace(reply.observation) | {"": ended(reply)}
    state = reply.state if isinstance(reply, Observation) else {}
    return {name: np.array(values) for name, values in state.items()}  # a view would keep the frames beside it alive


@dataclass
class PendingRequest:
    request: WorkerRequest
    answered: bool = False
    reply: Any = None
    error: Exception | None = None


class SupervisedWorker:
    """A worker whose replacement replays the running episodes, and then answers the pending requests.

    If the replay reaches another state than the policy saw, it drops those requests and raises `EpisodeLost`.
    """

    def __init__(self, number: int, config: HostedConfig, slots: range, connect: Callable[[int], WorkerLink]) -> None:
        self._number, self._config, self.slots, self._connect = number, config, slots, connect
        self._pending: deque[PendingRequest] = deque()
        self._history = RequestLog()
        self._deaths = 0  # since it last finished an episode
        self._baseline_bytes: int | None = None  # its memory when it first finished one
        self.restarts = 0
        self._launch()

    def await_start(self) -> None:
        self._guarded(self._link.receive)

    def send(self, request: WorkerRequest) -> PendingRequest:
        if request.method == "reset" and self._has_grown():
            self._recycle(request)
        self._pending.append(pending := PendingRequest(request))
        self._link.send(request.method, *request.arguments())
        return pending

    def reply(self, pending: PendingRequest) -> Any:
        while not pending.answered:
            self._guarded(self._receive)
        if pending.error is not None:
            raise pending.error
        return pending.reply

    def abandon(self) -> None:
        """Give up the worker's episodes and its pending requests."""
        self._history.forget()
        try:
            while self._pending:
                self._receive()
        except WorkerLost as lost:
            self._drop()
            self._recover(lost)
        self._drop()

    def hang_up(self) -> None:
        self._link.hang_up()

    def join(self) -> None:
        self._link.join()

    def _launch(self) -> None:
        self._link, self._baseline_bytes = self._connect(self._number), None
        self._link.send("start", self._config, self.slots)

    def _receive(self) -> None:
        pending = self._pending[0]
        try:
            pending.reply = self._link.receive()
            self._history.note(pending.request, pending.reply)
        except WorkerLost:
            raise
        except (InputError, RunError) as error:
            pending.error = error
        self._pending.popleft().answered = True
        if isinstance(pending.reply, Step) and ended(pending.reply).any():
            self._deaths, self._baseline_bytes = 0, self._baseline_bytes or self._link.resident

    def _guarded(self, wait: Callable[[], object]) -> None:
        try:
            wait()
        except WorkerLost as lost:
            self._recover(lost)

    def _recover(self, lost: WorkerLost) -> None:
        while self._deaths < self._config.restarts:
            self._deaths, self.restarts = self._deaths + 1, self.restarts + 1
            _log.warning("%s It is restarted, and its episodes are retried.", lost.cause)
            try:
                return self._replace()
            except WorkerLost as again:
                lost = again
        tried = f" That is {self._deaths + 1} times with no episode finished in between." if self._deaths else ""
        raise RunError(f"{lost.cause}{tried} {lost.advice}".strip()) from lost

    def _has_grown(self) -> bool:
        limit = self._config.max_growth_gib
        if limit is None or self._baseline_bytes is None:
            return False
        return self._link.resident - self._baseline_bytes > limit * 2**30

    def _recycle(self, reset: WorkerRequest) -> None:
        """Replace a worker that has grown too large, before it gets this `reset`."""
        while self._pending:
            self._guarded(self._receive)
        size = self._link.resident / 2**30
        _log.warning(
            "Simulator worker %d has grown to %.1f GiB, and is replaced: sim.max_growth_gib.", self._number, size
        )
        self._history.forget(reset.slots)
        self.restarts += 1
        self._guarded(self._replace)

    def _replace(self) -> None:
        self.hang_up()
        self.join()
        self._launch()
        self._link.receive()
        for entry in self._history.replay():
            self._link.send(entry.request.method, *entry.request.arguments())
            if not entry.repeats_in(self._link.receive()):
                self._drop()
                raise EpisodeLost(f"Simulator worker {self._number} was replaced, and its episodes did not repeat.")
        for pending in self._pending:
            self._link.send(pending.request.method, *pending.request.arguments())

    def _drop(self) -> None:
        self._history.forget()
        self._pending.clear()
