"""Messages between the trainer and its own workers, whose Python and NumPy may be of other versions."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

_PROTOCOL = 5  # the newest that Python 3.8 reads


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickles name private modules, which moved in 2.0."""
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def encode(message: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, _PROTOCOL).dump(message)
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    return pickle.loads(data)
