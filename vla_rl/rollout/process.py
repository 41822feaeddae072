"""The trainer's end of one worker process."""

from __future__ import annotations

import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from vla_rl.contracts import InputError, RunError
from vla_rl.contracts.hosted import HostedConfig
from vla_rl.rollout.messages import decode, encode
from vla_rl.rollout.spawn import reap, spawn


class WorkerLost(RunError):
    """A worker has died or frozen. Another may take its place."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}".strip()


class Link(ABC):
    """To a worker, which answers requests in order. Any number may be under way."""

    resident = 0  # bytes of its memory at its latest answer

    @abstractmethod
    def send(self, method: str, *arguments: object) -> None:
        """If the worker is lost, it is `receive` that says so."""

    @abstractmethod
    def receive(self) -> Any:
        """The oldest answer. Raises what the simulator raised, or `WorkerLost`."""

    @abstractmethod
    def hang_up(self) -> None:
        """Tell it to end."""

    @abstractmethod
    def join(self) -> object:
        """Wait a little for its end, and then force it."""


class Worker(Link):
    def __init__(
        self, number: int, config: HostedConfig, python: str | None, variables: Mapping[str, str], frames: int = -1
    ) -> None:
        self._number, self._timeout_s, self._python = number, config.timeout_s, python
        self._answered = self._silent = False
        lend = "vla_rl_sims", config._package()
        ours, theirs = socket.socketpair()
        # On the socket itself, so that it also holds for a worker that freezes in the middle of a message.
        deadline = struct.pack("ll", *divmod(max(int(min(config.timeout_s, 1e9) * 1e6), 1), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, deadline)
        self._connection = Connection(ours.detach())
        with theirs:
            try:
                self._process = spawn("vla_rl.rollout.worker:serve", (theirs.fileno(), frames), python, lend, variables)
            except OSError as error:
                if python is None:
                    raise
                raise InputError(f"sim.python={python} could not be started: {error.strerror}.") from error

    def send(self, method: str, *arguments: object) -> None:
        try:
            self._connection.send_bytes(encode((method, arguments)))
        except OSError as error:
            self._stop_if_silent(error)

    def receive(self) -> Any:
        try:
            error, result, self.resident = decode(self._connection.recv_bytes())
        except (EOFError, OSError) as cause:
            self._stop_if_silent(cause)
            raise self._lost() from cause
        self._answered = True
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        self._connection.close()

    def join(self) -> int:
        return reap(self._process)

    def _stop_if_silent(self, error: Exception) -> None:
        if isinstance(error, BlockingIOError):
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
    """What a method of `config` returns in another process, within `timeout_s`. None: under this interpreter."""
    worker = Worker(0, config, python, {})
    try:
        worker.send("ask", config, method)
        return worker.receive()
    finally:
        worker.hang_up()
        worker.join()
