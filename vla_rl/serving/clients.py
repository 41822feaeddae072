"""Which connections the server keeps. It drops a silent one only to make room."""

import time
from dataclasses import dataclass

from websockets.asyncio.server import ServerConnection

_SPARE_HANDSHAKES = 100


@dataclass(frozen=True)
class _Activity:
    has_asked: bool
    silent_since: float | None  # None while it waits for the policy


class Clients:
    """Only the event loop's thread may call it."""

    def __init__(self, most: int, idle_s: float) -> None:
        self._most, self._idle_s = most, idle_s
        self._opening: dict[ServerConnection, None] = {}  # oldest first
        self._admitted: dict[ServerConnection, _Activity] = {}

    def opened(self, connection: ServerConnection) -> None:
        """Connections that never shake hands must not use up the process's files."""
        self._opening[connection] = None
        if len(self._opening) > self._most + _SPARE_HANDSHAKES:
            self._drop(next(iter(self._opening)))

    def closed(self, connection: ServerConnection) -> None:
        self._opening.pop(connection, None)
        self._admitted.pop(connection, None)

    def has_room(self) -> bool:
        return len(self._admitted) < self._most or self._idlest() is not None

    def admit(self, connection: ServerConnection) -> bool:
        if connection not in self._opening or not self.has_room():
            return False
        if len(self._admitted) >= self._most and (idlest := self._idlest()):
            self._drop(idlest)
        del self._opening[connection]
        self._admitted[connection] = _Activity(False, time.monotonic())
        return True

    def asked(self, connection: ServerConnection) -> None:
        if connection in self._admitted:
            self._admitted[connection] = _Activity(True, None)

    def answered(self, connection: ServerConnection) -> None:
        if connection in self._admitted:
            self._admitted[connection] = _Activity(True, time.monotonic())

    def drop_all(self) -> None:
        for connection in [*self._opening, *self._admitted]:
            self._drop(connection)

    def _idlest(self) -> ServerConnection | None:
        """The one that may be dropped. A robot between episodes stays while any connection has never asked."""
        silent = {
            connection: (each.has_asked, each.silent_since)
            for connection, each in self._admitted.items()
            if each.silent_since is not None
        }
        first = min(silent, key=silent.__getitem__, default=None)
        return first if first and time.monotonic() - silent[first][1] >= self._idle_s else None

    def _drop(self, connection: ServerConnection) -> None:
        self.closed(connection)
        connection.transport.abort()  # a closing handshake would wait for it
