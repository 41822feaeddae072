"""A worker that is replaced when it dies, freezes or grows, without its caller noticing."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vla_rl.contracts import InputError, RunError, Step
from vla_rl.contracts.errors import EpisodeLost
from vla_rl.contracts.hosted import HostedConfig
from vla_rl.rollout.journal import Journal, Request, ended
from vla_rl.rollout.process import Link, WorkerLost

_log = logging.getLogger("vla_rl")


@dataclass
class Ticket:
    request: Request
    answered: bool = False
    reply: Any = None
    error: Exception | None = None


class Supervised:
    """The successor is led through the running episodes' actions again, and then answers what was still open.

    Where it arrives at another state than the policy saw, `EpisodeLost` is raised and nothing is open any more.
    """

    def __init__(self, number: int, config: HostedConfig, slots: range, connect: Callable[[int], Link]) -> None:
        self._number, self._config, self.slots, self._connect = number, config, slots, connect
        self._open: deque[Ticket] = deque()
        self._journal = Journal()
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
