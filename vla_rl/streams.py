"""Keep running when the reader of the output goes away, as `head` or a closed terminal does. Runs on Python 3.8."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast


class _TolerantStream:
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
        """Point the descriptor at /dev/null, since native code, children and Python's last flush use it too."""
        with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())


def ignoring_write_errors(stream: TextIO) -> TextIO:
    """Return `stream` wrapped so that it drops all further text once a write has failed."""
    return stream and cast(TextIO, _TolerantStream(stream))  # it is None in a process that was started without it


@contextmanager
def ignore_output_errors() -> Iterator[None]:
    """Within this context, a failure to write to stdout or stderr is no error."""
    earlier = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = streams = ignoring_write_errors(sys.stdout), ignoring_write_errors(sys.stderr)
    try:
        yield
    finally:
        for stream in filter(None, streams):
            stream.flush()
        sys.stdout, sys.stderr = earlier
