"""The policy server: its settings, its connections, authentication and `/healthz`.

One thread serves all connections, and another runs the policy. Each connection holds its client's episode.
"""

import asyncio
import hmac
import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

import numpy as np
import torch
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request as HttpRequest
from websockets.http11 import Response

from vla_rl.contracts import MAX_PIXELS, EnvSpec, InputError, RunError, bounded
from vla_rl.contracts.errors import MAX_BATCH
from vla_rl.policy import Agent, Memory, probe_observation
from vla_rl.serving.answering import ConnectionState, Log, Responder
from vla_rl.serving.batching import Answer, Batcher, Request
from vla_rl.serving.client import KEY_VARIABLE, allow_connections, api_key, is_loopback

_SHORTEST_KEY = 16
_SPARE_HANDSHAKES = 100  # connections that may be opening beyond serve.clients
_STUCK_S = 60.0  # a longer call of the policy makes the server unhealthy
_FULL = "It has as many clients as serve.clients and `ulimit -n` allow."
_LARGE_MESSAGE = 2**20  # bytes
_QUIET = logging.getLogger("vla_rl.serving")  # the library would print a traceback for every port scan
_QUIET.propagate = False


@dataclass
class ServeConfig:
    host: str = "127.0.0.1"
    port: int = bounded(8000, ge=0, lt=2**16)  # 0: any that is free
    batch: int = bounded(16, ge=1, le=4096)  # the most observations in one call of the policy
    clients: int = bounded(256, ge=1, le=MAX_BATCH)  # the most connections
    idle_s: float = bounded(10.0, ge=0)  # the silence after which a client may lose its place, if there is no other
    message_mib: float = bounded(64.0, gt=0, le=4096)  # the largest message
    image_size: int | None = bounded(None, ge=8, le=MAX_PIXELS)  # of the policy's cameras; null: as in training

    def key(self) -> str:
        """Return the API key, or "" if clients need none. Refuses an open address without one."""
        if not is_loopback(self.host) and len(api_key()) < _SHORTEST_KEY:
            raise InputError(
                f"serve.host={self.host} is open to other machines, which needs a key. Set {KEY_VARIABLE} to at "
                f"least {_SHORTEST_KEY} random characters, here and for the clients, or keep serve.host=127.0.0.1."
            )
        return api_key()


class Server:
    """Serves `agent`. `seed` sets the noise of episodes that bring none, and `say` writes a line of output."""

    def __init__(
        self, agent: Agent, spec: EnvSpec, config: ServeConfig, seed: int, say: Callable[[str], object]
    ) -> None:
        self._agent, self._spec, self._config, self._key, self._log = agent, spec, config, config.key(), Log(say)
        self._responder = Responder(agent, spec, seed, self._log)
        self._greeting = self._responder.greeting()
        self._batcher = Batcher(agent, config.batch, self._responder.check_state)
        self._clients = Clients(allow_connections(config.clients), config.idle_s)
        self._probe = probe_observation(spec, 1, agent.history)

    @contextmanager
    def serving(self, listener: socket.socket) -> Iterator[Future[None]]:
        """Warm up and listen. Yield a future that ends early only if the network thread fails."""
        stop: Future[None] = Future()
        # CUDA keeps its handles and plans by thread, so the policy has one of its own.
        with self._log, ThreadPoolExecutor(1) as policy_thread, ThreadPoolExecutor(1) as network_thread:
            policy_thread.submit(self._warm_up).result()
            try:
                listener.listen(self._config.clients)
            except OSError as error:
                raise _cannot_listen(self._config, error) from error
            try:
                policy_thread.submit(self._batcher.run)
                yield network_thread.submit(asyncio.run, self._serve(listener, stop))
            finally:
                stop.set_result(None)
                self._batcher.stop()

    def _warm_up(self) -> None:
        for size in {1, self._config.batch}:
            memories = [Memory(np.random.default_rng(row)) for row in range(size)]
            try:
                self._agent.act(probe_observation(self._spec, size, self._agent.history), memories)
            except (torch.OutOfMemoryError, MemoryError) as error:
                raise InputError(f"There is no memory for {size} observations. Lower serve.batch.") from error

    async def _serve(self, listener: socket.socket, stop: Future[None]) -> None:
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self._log.say(context["message"]))
        server = await serve(
            self._handle_connection,
            sock=listener,
            backlog=min(self._config.clients + 100, socket.SOMAXCONN),
            create_connection=partial(_Connection, self._clients),  # type: ignore[arg-type]
            process_request=self._authorise,
            process_response=self._admit,
            origins=[None],  # a web page in a browser on this machine must not reach the robot's policy
            compression=None,
            max_size=int(self._config.message_mib * 2**20),
            max_queue=1,
            ping_timeout=None,  # a client may be too busy to answer
            close_timeout=1,
            logger=_QUIET,
        )
        await asyncio.wrap_future(stop)
        server.close(close_connections=False)
        self._clients.drop_all()

    async def _authorise(self, connection: ServerConnection, request: HttpRequest) -> Response | None:
        if request.path == "/healthz":
            problem = await self._health_problem()
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, f"{problem or 'OK'}\n"
            )
        offered = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._key and not hmac.compare_digest(offered, f"Api-Key {self._key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"Set {KEY_VARIABLE} to the server's key.\n")
        return None

    def _admit(self, connection: ServerConnection, _: HttpRequest, response: Response) -> Response | None:
        """Give the connection a place. This comes last, so that a refused request displaces no client."""
        if response.status_code == HTTPStatus.SWITCHING_PROTOCOLS and not self._clients.admit(connection):
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{_FULL}\n")
        return None

    async def _health_problem(self) -> str | None:
        """Return why a new client would get no actions, or None."""
        busy_since = self._batcher.busy_since
        if not self._clients.has_room():
            return _FULL
        if busy_since is not None and time.monotonic() - busy_since > _STUCK_S:
            return f"The policy has not returned for over {_STUCK_S:g} s."
        if self._batcher.failed:  # perhaps only on one client's observation
            try:
                await self._ask(Request(self._probe, Memory(np.random.default_rng(0)), is_probe=True))
            except Exception:
                return "The policy fails on a made-up observation too. The server's output has the cause."
        return None

    async def _handle_connection(self, connection: ServerConnection) -> None:
        state = ConnectionState()
        with suppress(ConnectionClosed):
            await connection.send(self._greeting)
            while True:
                await self._answer_next(connection, state)

    async def _answer_next(self, connection: ServerConnection, state: ConnectionState) -> None:
        """Answer one message. An error is sent as text, which ends the episode but not the connection."""
        data = await connection.recv()
        self._clients.asked(connection)
        try:
            request, client = await asyncio.to_thread(self._responder.read, data, state)
            answer: bytes | str = self._responder.write(await self._ask(request), client)
        except Exception as error:
            state.memory, answer = None, str(error) if isinstance(error, InputError | RunError) else repr(error)
            self._log.say(f"Refused a message: {answer!r:.400}")
        self._clients.answered(connection)
        await connection.send(answer)
        if len(data) > _LARGE_MESSAGE:  # the library keeps a connection's last frame, which the pong replaces
            await connection.ping()

    async def _ask(self, request: Request) -> Answer:
        self._batcher.submit(request)
        return await asyncio.wrap_future(request.answer)


@contextmanager
def bound(config: ServeConfig) -> Iterator[socket.socket]:
    """Bind the port before the weights load, so that one in use is refused at once. `Server.serving` listens."""
    with ExitStack() as stack:
        try:
            family, kind, _, _, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(family, kind))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise _cannot_listen(config, error) from error
        yield listener


@dataclass(frozen=True)
class _Activity:
    has_asked: bool
    silent_since: float | None  # None while it waits for the policy


class Clients:
    """Keeps at most `most` connections, dropping idle ones for new ones. Only the event loop's thread may use it."""

    def __init__(self, most: int, idle_s: float) -> None:
        self._most, self._idle_s = most, idle_s
        self._opening: dict[ServerConnection, None] = {}  # oldest first
        self._admitted: dict[ServerConnection, _Activity] = {}

    def opened(self, connection: ServerConnection) -> None:
        """Note a new socket. Those that never shake hands are dropped before they use up the process's files."""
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
        """Return the client to drop, if any. Those that never sent a message go before a robot between episodes."""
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


_QUIET.addHandler(logging.NullHandler())


class _Connection(ServerConnection):
    """Reports its opening and closing to `clients`, even if it never shakes hands."""

    def __init__(self, clients: Clients, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._clients = clients

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clients.closed(self)


def _cannot_listen(config: ServeConfig, error: Exception) -> InputError:
    return InputError(
        f"Cannot listen on {config.host}:{config.port} ({error}). Choose another serve.port or serve.host."
    )
