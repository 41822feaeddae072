"""The policy server: a thread for each connection, which holds that client's episode."""

import hmac
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from http import HTTPStatus
from itertools import count
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request as HttpRequest
from websockets.http11 import Response
from websockets.sync.server import ServerConnection, serve

from vla_rl.contracts import EnvSpec, InputError, RunError
from vla_rl.contracts.conventions import AXIS_ANGLE
from vla_rl.contracts.episode import derive_seed
from vla_rl.policy import Agent, Memory
from vla_rl.policy.base import Model
from vla_rl.policy.probe import probe_observation
from vla_rl.serving.batching import Batcher, Request
from vla_rl.serving.client import KEY_VARIABLE
from vla_rl.serving.config import ServeConfig
from vla_rl.serving.messages import Inputs
from vla_rl.serving.wire import decode, encode

PROTOCOL = 1
_QUIET = logging.getLogger("vla_rl.serving")  # the library would print a traceback for every port scan
_QUIET.addHandler(logging.NullHandler())
_QUIET.propagate = False


@contextmanager
def bound(config: ServeConfig) -> Iterator[socket.socket]:
    """Taken before the weights load, so that a port in use is refused at once. Nothing connects until `serving`."""
    with ExitStack() as stack:
        try:
            family, kind, _, _, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(family, kind))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise _cannot_listen(config, error) from error
        yield listener


class Server:
    """Constructing it warms the policy up."""

    def __init__(self, agent: Agent, spec: EnvSpec, config: ServeConfig, seed: int, say: Callable[[str], None]) -> None:
        self._config, self._key, self._seed, self._say = config, config.key(), seed, say
        self.inputs, self._batcher = _inputs(agent, spec), Batcher(agent, config.batch)
        self._connections: set[ServerConnection] = set()
        self._episodes = count()
        described = {"protocol": PROTOCOL, "label": agent.label, "chunk": agent.chunk, "caveats": agent.caveats}
        self._greeting = encode({"vla_rl": described | asdict(self.inputs) | {"action": asdict(spec.action)}})
        for size in {1, config.batch}:  # kernels are chosen, and memory is found to suffice, before anyone waits
            memories = [Memory(np.random.default_rng(row)) for row in range(size)]
            agent.act(probe_observation(spec, size, agent.history), memories)

    @contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        try:
            listener.listen(self._config.clients)
        except OSError as error:
            raise _cannot_listen(self._config, error) from error
        server = serve(
            self._converse,
            sock=listener,
            process_request=self._admit,
            origins=[None],  # a web page in a browser on this machine must not reach the robot's policy
            compression=None,
            max_size=int(self._config.message_mib * 2**20),
            max_queue=1,
            ping_timeout=None,  # a client may be too busy to answer
            close_timeout=1,
            logger=_QUIET,
        )
        threads = [threading.Thread(target=job, daemon=True) for job in (server.serve_forever, self._batcher.run)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            for connection in list(self._connections):
                connection.close_socket()
            server.shutdown()
            self._batcher.stop()
            for thread in threads:
                thread.join()

    def _admit(self, connection: ServerConnection, request: HttpRequest) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        offered = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._key and not hmac.compare_digest(offered, f"Api-Key {self._key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"Set {KEY_VARIABLE} to the server's key.\n")
        if len(self._connections) >= self._config.clients:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "It has as many as serve.clients allows.\n")
        return None

    def _converse(self, connection: ServerConnection) -> None:
        self._connections.add(connection)
        try:
            with suppress(ConnectionClosed):
                connection.send(self._greeting)
                self._answer_all(connection)
        finally:
            self._connections.discard(connection)

    def _answer_all(self, connection: ServerConnection) -> None:
        """An error is answered in text. It ends the episode, and leaves the connection open."""
        memory, prompt = None, ""
        for data in connection:
            try:
                message = decode(data)
                observation = self.inputs.read(message)
                if memory is None or _resets(message) or observation.instructions[0] != prompt:
                    memory, prompt = self._new_memory(message), observation.instructions[0]
                self._batcher.submit(request := Request(observation, memory))
                answer: bytes | str = encode(request.answer.result())
            except Exception as error:
                memory, answer = None, str(error) if isinstance(error, InputError | RunError) else repr(error)
                self._say(f"Refused a message: {answer!r:.400}")
            connection.send(answer)

    def _new_memory(self, message: Mapping[Any, Any]) -> Memory:
        seed = message.get("seed", derive_seed("served", self._seed, next(self._episodes)))
        if not isinstance(seed, int) or seed < 0:
            raise InputError("The key 'seed' must hold a whole number, 0 or more.")
        return Memory(np.random.default_rng(seed))


def _resets(message: Mapping[Any, Any]) -> bool:
    if not isinstance(reset := message.get("reset", False), int):
        raise InputError("The key 'reset' must hold true or false.")
    return bool(reset)


def _inputs(agent: Agent, spec: EnvSpec) -> Inputs:
    """What the agent or any policy beneath it reads."""
    read = [part.conventions for part in agent.modules() if isinstance(part, Model)]
    cameras = {role: spec.cameras[role] for each in read for role in each.cameras}
    fields = ("eef_quat" if name == AXIS_ANGLE else name for each in read for name in each.state)
    return Inputs(cameras, {name: spec.state[name] for name in fields}, agent.history)


def _cannot_listen(config: ServeConfig, error: Exception) -> InputError:
    return InputError(
        f"Cannot listen on {config.host}:{config.port} ({error}). Choose another serve.port or serve.host."
    )
