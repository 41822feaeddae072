"""Messages between our own processes, over sockets that only they hold."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vla_rl import process
from vla_rl.contracts import InputError, RunError

_START_S = 300.0  # a first start may compile the virtual Franka's renderer


class Channel(process.Channel):
    def send(self, *message: Any) -> None:
        super().send(message)


class ChildProcess:
    """A process that is sent its settings, and answers each question with `(error, result)`.

    It ends when its channel closes, so it cannot outlive this one.
    """

    def __init__(
        self,
        name: str,
        entry: str,
        config: object,
        python: str | None = None,
        variables: Mapping[str, str] | None = None,
        sockets: Sequence[socket.socket] = (),
    ) -> None:
        self._name, self._python, self._answered = name, python, False
        lend: Iterable[str] = ("vla_rl_robot", type(config).__module__.partition(".")[0])
        variables = {**process.ONE_THREAD, **(variables or {})}
        try:
            self._child = process.ChildProcess(entry, python, lend, variables, [each.fileno() for each in sockets])
        except OSError as error:
            raise InputError(f"robot.python={python} could not be started: {error.strerror}.") from error
        finally:
            for each in sockets:
                each.close()
        self.process, self._channel = self._child.popen, self._child.channel
        try:
            self.ask(config, timeout=_START_S)
        except BaseException:
            self.close()
            raise

    def tell(self, *message: Any) -> None:
        try:
            self._channel.send(message)
        except OSError as error:
            raise self._died() from error

    def ask(self, *message: Any, timeout: float = 5.0) -> Any:
        self.tell(*message)
        try:
            if not self._channel.waiting(timeout):
                self.process.kill()  # if it woke up, it would act on what is stale
                raise RunError(f"{self._name} was silent for {timeout:g} s and was stopped.")
            error, result = self._channel.receive()
        except (EOFError, OSError) as cause:
            raise self._died() from cause
        self._answered = True
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._channel.connection.close()
        self._child.join()

    def _died(self) -> Exception:
        status = self._child.join()
        if self._python is not None and not self._answered:
            return InputError(
                f"robot.python={self._python} ended with status {status} before it answered. It must be Python 3.8 or "
                "newer, with NumPy and the robot's middleware."
            )
        return RunError(f"{self._name} ended with status {status}.")
