"""A worker that is replaced when it dies, freezes or grows, without its caller noticing."""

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


@dataclass(frozen=True)
class Request:
    method: str
    slots: Sequence[int]  # numbered from the worker's first
    rows: Any = None  # an array or a list, with an entry for each slot
    common: tuple[object, ...] = ()

    def arguments(self) -> tuple[object, ...]:
        return list(self.slots), *([] if self.rows is None else [self.rows]), *self.common

    def take(self, rows: list[int]) -> Request:
        kept = self.rows
        if kept is not None:
            kept = kept[rows] if isinstance(kept, np.ndarray) else [kept[row] for row in rows]
        return replace(self, slots=[self.slots[row] for row in rows], rows=kept)


@dataclass(frozen=True)
class Entry:
    request: Request
    trace: Mapping[str, np.ndarray]  # what `_trace` kept of the reply

    def repeats_in(self, reply: Any) -> bool:
        """Without any state there is no telling, and it counts as not."""
        if isinstance(reply, Observation) and not reply.state:
            return False
        again = _trace(reply)
        return all(np.array_equal(values, again[name], equal_nan=True) for name, values in self.trace.items())


class RequestLog:
    """It holds an episode until it ends, or for one that is filmed until its slot is reset."""

    def __init__(self) -> None:
        self._numbers = count()
        self._slots: dict[int, list[tuple[int, Entry, int]]] = {}  # the entry's number, and the slot's row in it
        self._filmed: set[int] = set()

    def note(self, request: Request, reply: Any) -> None:
        """`request` has been answered. The first of a reset's `common` holds the slots that are filmed."""
        if request.method == "reset":
            self.forget(request.slots)
            self._slots |= {slot: [] for slot in request.slots}
            self._filmed |= set(request.common[0])  # type: ignore[call-overload]
        elif request.method not in ("step", "expert_actions"):  # an expert may have a memory
            return
        number, entry = next(self._numbers), Entry(request, _trace(reply))
        for row, slot in enumerate(request.slots):
            if slot in self._slots:
                self._slots[slot].append((number, entry, row))
        if isinstance(reply, Step):
            self.forget([*{request.slots[row] for row in np.flatnonzero(ended(reply)).tolist()} - self._filmed])

    def forget(self, slots: Sequence[int] | None = None) -> None:
        for slot in list(self._slots) if slots is None else slots:
            self._slots.pop(slot, None)
            self._filmed.discard(slot)

    def replay(self) -> Iterator[Entry]:
        """In the same order and the same batches, as a simulator that steps all slots at once needs them."""
        entries, rows = {}, defaultdict(list)
        for notes in self._slots.values():
            for number, entry, row in notes:
                entries[number] = entry
                rows[number].append(row)
        for number, entry in sorted(entries.items()):
            kept = sorted(rows[number])
            yield Entry(entry.request.take(kept), {name: values[kept] for name, values in entry.trace.items()})


def ended(step: Step) -> np.ndarray:
    return step.terminated | step.truncated


def _trace(reply: Any) -> dict[str, np.ndarray]:
    if isinstance(reply, Step):
        return _trace(reply.observation) | {"": ended(reply)}
    state = reply.state if isinstance(reply, Observation) else {}
    return {name: np.array(values) for name, values in state.items()}  # a view would keep the frames beside it alive


_log = logging.getLogger("vla_rl")


@dataclass
class Ticket:
    request: Request
    answered: bool = False
    reply: Any = None
    error: Exception | None = None


class SupervisedWorker:
    """The successor is led through the running episodes' actions again, and then answers what was still open.

    Where it arrives at another state than the policy saw, `EpisodeLost` is raised and nothing is open any more.
    """

    def __init__(self, number: int, config: HostedConfig, slots: range, connect: Callable[[int], WorkerLink]) -> None:
        self._number, self._config, self.slots, self._connect = number, config, slots, connect
        self._open: deque[Ticket] = deque()
        self._journal = RequestLog()
        self._deaths = 0  # since it last finished an episode
        self._settled: int | None = None  # its memory when it first did
        self.restarts = 0
        self._launch()

    def await_start(self) -> None:
        self._guarded(self._link.receive)

    def send(self, request: Request) -> Ticket:
        if request.method == "reset" and self._has_grown():
            self._recycle(request)
        self._open.append(ticket := Ticket(request))
        self._link.send(request.method, *request.arguments())
        return ticket

    def reply(self, ticket: Ticket) -> Any:
        while not ticket.answered:
            self._guarded(self._receive)
        if ticket.error is not None:
            raise ticket.error
        return ticket.reply

    def abandon(self) -> None:
        """Give up its episodes, and whatever it has been asked."""
        self._journal.forget()
        try:
            while self._open:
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
        self._link, self._settled = self._connect(self._number), None
        self._link.send("start", self._config, self.slots)

    def _receive(self) -> None:
        ticket = self._open[0]
        try:
            ticket.reply = self._link.receive()
            self._journal.note(ticket.request, ticket.reply)
        except WorkerLost:
            raise
        except (InputError, RunError) as error:
            ticket.error = error
        self._open.popleft().answered = True
        if isinstance(ticket.reply, Step) and ended(ticket.reply).any():
            self._deaths, self._settled = 0, self._settled or self._link.resident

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
        tried = f" That is {self._deaths + 1} times with no episode finished in between." * (self._deaths > 0)
        raise RunError(f"{lost.cause}{tried} {lost.advice}".strip()) from lost

    def _has_grown(self) -> bool:
        limit = self._config.max_growth_gib
        return limit is not None and self._settled is not None and self._link.resident - self._settled > limit * 2**30

    def _recycle(self, reset: Request) -> None:
        while self._open:
            self._guarded(self._receive)
        size = self._link.resident / 2**30
        _log.warning(
            "Simulator worker %d has grown to %.1f GiB, and is replaced: sim.max_growth_gib.", self._number, size
        )
        self._journal.forget(reset.slots)
        self.restarts += 1
        self._guarded(self._replace)

    def _replace(self) -> None:
        self.hang_up()
        self.join()
        self._launch()
        self._link.receive()
        for entry in self._journal.replay():
            self._link.send(entry.request.method, *entry.request.arguments())
            if not entry.repeats_in(self._link.receive()):
                self._drop()
                raise EpisodeLost(f"Simulator worker {self._number} was replaced, and its episodes did not repeat.")
        for ticket in self._open:
            self._link.send(ticket.request.method, *ticket.request.arguments())

    def _drop(self) -> None:
        self._journal.forget()
        self._open.clear()
