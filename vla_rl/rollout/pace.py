"""Hearing of actions as they are executed, long before their episodes end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[int], None] | None] = ContextVar("listener", default=None)


@contextmanager
def on_actions(listener: Callable[[int], None]) -> Iterator[None]:
    """`listener` gets the number of actions of each step that this thread plays."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def count_actions(count: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(count)
