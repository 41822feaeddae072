"""Child processes: simulator workers, the off-policy learner and the robot's bridge all start and talk this way.

A child is a fresh interpreter, which inherits neither torch nor the user's main script. It may be another Python, from
3.8 on, with another NumPy. Messages are pickles, on a socket that only the two processes hold.
"""

from __future__ import annotations

import importlib.util
import io
import json
import os
import pickle
import signal
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["ONE_THREAD", "Channel", "ChildProcess"]

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "LP_NUM_THREADS"), "1"
)
"""Variables for children that together fill the cores, where threads inside them would only compete."""

_PROTOCOL = 5  # the newest that Python 3.8 reads


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickles name private modules, which moved in 2.0."""
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def encode(message: object) -> list[Any]:
    """Return the pickle of `message`, followed by each `pickle.PickleBuffer` in it, which only the kernel copies."""
    body = io.BytesIO()
    buffers: list[memoryview] = []
    _Pickler(body, _PROTOCOL, buffer_callback=lambda data: buffers.append(data.raw())).dump(message)
    return [body.getvalue(), *buffers]


def decode(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class Channel:
    """One end of the socket with this file descriptor. Any thread may send, and one may receive.

    Once the other end is gone, both directions raise `EOFError` or `OSError`.
    """

    def __init__(self, descriptor: int) -> None:
        self.connection = socket.socket(fileno=descriptor)
        self.connection.setblocking(True)
        self._sending = threading.Lock()

    def set_timeout(self, seconds: float) -> None:
        """Raise `TimeoutError` after so long without a byte, also if the other end freezes within a message."""
        deadline = struct.pack("ll", *divmod(max(int(min(seconds, 1e9) * 1e6), 1), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.connection.setsockopt(socket.SOL_SOCKET, option, deadline)

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def receive(self) -> Any:
        return decode(self.receive_encoded())

    def waiting(self, timeout: float = 0.0) -> bool:
        """Return whether a message has begun to arrive, waiting for up to `timeout` seconds."""
        if self.connection.fileno() < 0:
            raise EOFError
        return bool(wait([self.connection], max(timeout, 0.0)))

    def send_encoded(self, parts: Sequence[Any]) -> None:
        body, *buffers = parts
        head = struct.pack(f"{1 + len(parts)}Q", len(buffers), *map(len, parts))
        with self._sending:
            try:
                for part in (head + body, *buffers):
                    self.connection.sendall(part)
            except BlockingIOError:
                raise TimeoutError from None

    def receive_encoded(self) -> list[bytes]:
        count, size = struct.unpack("2Q", self._read(16))
        sizes = struct.unpack(f"{count}Q", self._read(8 * count))
        return [self._read(each) for each in (size, *sizes)]

    def close(self) -> None:
        self.connection.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # a signal cuts the wait short
            try:
                more = self.connection.recv(size - len(data), socket.MSG_WAITALL)
            except BlockingIOError:
                raise TimeoutError from None
            if not more:
                raise EOFError
            data += more
        return data


class ChildProcess:
    """Calls a function in a new process. The function must return once its channel closes.

    Args:
        entry: the function, as `module:function`. It gets the descriptor of its `Channel`, and then `descriptors`.
        python: the child's interpreter. None: this one.
        lend: the packages, besides `vla_rl`, that another interpreter imports from this one's folders.
        variables: environment variables to add.
        descriptors: further files or sockets for the child, of which -1 is none.

    Raises:
        OSError: if `python` cannot be started.
    """

    def __init__(
        self,
        entry: str,
        python: str | None = None,
        lend: Iterable[str] = (),
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        boot, imports = Path(__file__).with_name("boot.py"), json.dumps(_imports(python, lend))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            passed = [theirs.fileno(), *descriptors]
            self.popen = subprocess.Popen(
                [python or sys.executable, str(boot), entry, imports, *map(str, passed)],
                pass_fds=[each for each in passed if each >= 0],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **(variables or {})},
            )
            self.channel = Channel(ours.detach())
        self.pid = self.popen.pid

    def kill(self) -> None:
        self.popen.kill()

    def join(self) -> int:
        """Return the exit status of a child that has been told to end. One that does not end is killed."""
        try:
            return self.popen.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot even die
            self.popen.wait(timeout=30)
        return -signal.SIGKILL if self.popen.returncode is None else self.popen.returncode


def _imports(python: str | None, lend: Iterable[str]) -> tuple[list[str], list[str], dict[str, str]]:
    """Return the folders to search before and after the child's own, and the folder of each package that is lent."""
    path = [str(Path(entry).absolute()) for entry in sys.path]  # a user's own simulator must be found there too
    if python is None:
        return path, [], {}
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    own = [entry for entry in path if not any(Path(entry).is_relative_to(folder) for folder in installed)]
    lent = {}
    for name in ("vla_rl", *lend):
        spec = importlib.util.find_spec(name) if name != "__main__" else None
        if spec is not None and spec.origin is not None:
            lent[name] = str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
    return [], [entry for entry in own if Path(entry).is_dir()], lent
