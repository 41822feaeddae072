"""The server's remarks, written by a thread of their own so that a reader who has stopped holds up no client."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

_MOST_WAITING = 1000
_MOST_TOPICS = 1000
_CLOSING_S = 1.0
_PACKAGE = logging.getLogger("vla_rl")


class Log(logging.Handler):
    """Lines are dropped while too many wait, and when they cannot be written. It takes the policy's warnings too."""

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__(logging.WARNING)
        self._write = write
        self._topics: set[str] = set()
        self._waiting: queue.Queue[str | None] = queue.Queue(_MOST_WAITING)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()
        _PACKAGE.addHandler(self)

    def __exit__(self, *_: object) -> None:
        _PACKAGE.removeHandler(self)
        with suppress(queue.Full):
            self._waiting.put_nowait(None)
        self._thread.join(_CLOSING_S)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def say(self, text: str) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(text)

    def note(self, text: str, topic: str | None = None) -> None:
        """Once for each `topic`, which is the text itself by default."""
        if (topic := topic or text) not in self._topics and len(self._topics) < _MOST_TOPICS:
            self._topics.add(topic)
            self.say(f"Note: {text}")

    def _run(self) -> None:
        while (text := self._waiting.get()) is not None:
            with suppress(OSError):
                self._write(text)
