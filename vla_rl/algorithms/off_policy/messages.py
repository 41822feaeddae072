"""What the acting process and its own learner process tell each other, over a socket that only they hold."""

import pickle
import select
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import StateDict
from vla_rl.algorithms.off_policy.guard import Directive
from vla_rl.algorithms.off_policy.learner import UpdateMetrics, UpdateSchedule

_LENGTH_BYTES = 8

Arrays = dict[str, np.ndarray]
"""Tensors as they travel: these unpickle far faster, which spares the acting process's interpreter lock."""


@dataclass(frozen=True)
class Begin:
    schedule: UpdateSchedule  # with empty replays
    parts: StateDict  # to go on from
    seed: int


@dataclass(frozen=True)
class Admit:
    stop: int  # every episode before this number is stored
    directive: Directive | None  # in the light of them


@dataclass(frozen=True)
class Snapshot:
    """Asks for a `Report` with a `state`."""


@dataclass(frozen=True)
class Heartbeat:
    busy_s: float  # on the present piece of work: starting, an update, an episode or a snapshot


@dataclass(frozen=True)
class Report:
    """The learner between two updates."""

    weights: Arrays  # the network's, with its buffers
    updates: int
    due: int
    admitted: int  # episodes
    replay_steps: int
    tally: UpdateMetrics  # since the last report
    state: Arrays | None


@dataclass(frozen=True)
class Failure:
    cause: str


class Channel:
    """Any thread may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        self._end, self._sending = end, threading.Lock()
        self._incoming = select.poll()
        self._incoming.register(end, select.POLLIN)

    def send(self, encoded: bytes) -> None:
        with self._sending:
            self._end.sendall(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)

    def receive(self, silence_s: float | None = None) -> Any:
        """Raises `TimeoutError` after so long without a byte, even within a message, and `EOFError` at the end."""
        length = int.from_bytes(self._read(_LENGTH_BYTES, silence_s), "little")
        return pickle.loads(self._read(length, silence_s))

    def _read(self, size: int, silence_s: float | None) -> bytearray:
        data, filled = bytearray(size), 0
        while filled < size:
            if not self._incoming.poll(None if silence_s is None else 1000 * silence_s):
                raise TimeoutError
            if not (count := self._end.recv_into(memoryview(data)[filled:])):
                raise EOFError
            filled += count
        return data


def encode(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
