"""Messages between our own processes, over sockets that only they hold."""

from __future__ import annotations

import io
import pickle
import socket
import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl.rollout.messages import decode, encode
from vla_rl.rollout.spawn import reap, spawn
from vla_rl_robot.driver import Frame

_START_S = 300.0  # a first start may compile the virtual Franka's renderer


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Frame):
            data = pickle.PickleBuffer(value.data)
            return Frame, (value.stamp, data, value.encoding, value.height, value.width, value.step)
        return (decode, (encode(value),)) if isinstance(value, (np.ndarray, np.generic)) else NotImplemented


class Channel:
    """Any thread may send. Once the other end is gone, both directions raise EOFError or OSError.

    A message is a pickle and then the bytes of each of its frames, which only the kernel copies.
    """

    def __init__(self, descriptor: int) -> None:
        self.connection, self._sending = socket.socket(fileno=descriptor), threading.Lock()
        self.connection.setblocking(True)

    def send(self, *message: Any) -> None:
        body = io.BytesIO()
        frames: list[memoryview] = []
        _Pickler(body, 5, buffer_callback=lambda data: frames.append(data.raw())).dump(message)
        head = struct.pack(f"{2 + len(frames)}Q", len(frames), body.tell(), *map(len, frames))
        with self._sending:
            self.connection.sendall(head + body.getvalue())
            for frame in frames:
                self.connection.sendall(frame)

    def waiting(self, timeout: float = 0.0) -> bool:
        if self.connection.fileno() < 0:
            raise EOFError
        return bool(wait([self.connection], max(timeout, 0.0)))

    def receive(self) -> tuple[Any, ...]:
        count, size = struct.unpack("2Q", self._read(16))
        sizes = struct.unpack(f"{count}Q", self._read(8 * count))
        return pickle.loads(self._read(size), buffers=[self._read(each) for each in sizes])

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # a signal cuts the wait short
            if not (more := self.connection.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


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
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours.detach())
        lend: Iterable[str] = ("vla_rl_robot", type(config).__module__.partition(".")[0])
        try:
            self.process = spawn(entry, [each.fileno() for each in (theirs, *sockets)], python, lend, variables or {})
        except OSError as error:
            raise InputError(f"robot.python={python} could not be started: {error.strerror}.") from error
        finally:
            for each in (theirs, *sockets):
                each.close()
        try:
            self.ask(config, timeout=_START_S)
        except BaseException:
            self.close()
            raise

    def tell(self, *message: Any) -> None:
        try:
            self._channel.send(*message)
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
        reap(self.process)

    def _died(self) -> Exception:
        status = reap(self.process)
        if self._python is not None and not self._answered:
            return InputError(
                f"robot.python={self._python} ended with status {status} before it answered. It must be Python 3.8 or "
                "newer, with NumPy and the robot's middleware."
            )
        return RunError(f"{self._name} ended with status {status}.")
