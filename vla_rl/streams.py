"""Output whose reader may go away, as `head` and a closed terminal do. Workers import it, so it runs on Python 3.8."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError:
            self._silence()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._silence()

    def _silence(self) -> None:
        """By its descriptor, which native code, later children and Python's last flush use too."""
        with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())


def forgiving(stream: TextIO) -> TextIO:
    """`stream`, which drops all further text once a write has failed."""
    return stream and cast(TextIO, _Forgiving(stream))  # it is None in a process that was started without it


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Within it, no failure to print is an error."""
    earlier = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = streams = forgiving(sys.stdout), forgiving(sys.stderr)
    try:
        yield
    finally:
        for stream in filter(None, streams):
            stream.flush()
        sys.stdout, sys.stderr = earlier
