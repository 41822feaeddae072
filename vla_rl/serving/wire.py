"""openpi's encoding: msgpack maps, in which an array is a map of its bytes, type and shape. Nothing is unpickled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from vla_rl.contracts import InputError

PROTOCOL = 1
"""Of what we add to openpi's: the greeting's `vla_rl` entry, and the keys of a message."""

_PLAIN_TYPE = re.compile(r"[<>|=][biufSU]\d+")
_MOST_ITEMS = 4096  # of a list or a map: decoded, they take far more memory than on the wire


def encode(message: Mapping[str, Any]) -> bytes:
    return msgpack.packb(message, default=_from_numpy)


def decode(data: bytes | str) -> dict[Any, Any]:
    if isinstance(data, str):
        raise InputError("The message is text, and must be a binary msgpack map.")
    budget = _Budget()
    try:
        message = msgpack.unpackb(
            data,
            object_hook=lambda values: _to_numpy(budget.spend(values)),
            list_hook=budget.spend,
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
        )
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(f"The message is not msgpack as openpi's client writes it: {error!r:.200}") from error
    if not isinstance(message, dict):
        raise InputError(f"The message holds a {type(message).__name__}, and must hold a map.")
    return message


class _Budget:
    def __init__(self) -> None:
        self._left = 4 * _MOST_ITEMS

    def spend(self, items: Any) -> Any:
        self._left -= len(items) + 1
        if self._left < 0:
            raise ValueError("it has too many entries; send pictures as arrays, not as lists")
        return items


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or not _PLAIN_TYPE.fullmatch(value.dtype.str):
        raise TypeError(f"A {type(value).__name__} of that kind cannot be sent.")
    return {b"__ndarray__": True, b"dtype": value.dtype.str, b"shape": value.shape, b"data": value.tobytes()}


def _to_numpy(values: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in values:
        return values[b"data"]
    if b"__ndarray__" not in values:
        return values
    if not _PLAIN_TYPE.fullmatch(values[b"dtype"]):
        raise ValueError(f"an array has the type {values[b'dtype']}, and only numbers and text are read")
    return np.frombuffer(values[b"data"], values[b"dtype"]).reshape(values[b"shape"])
