"""One connection to a policy server."""

from __future__ import annotations

import ipaddress
import math
import os
import resource
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from vla_rl.contracts import InputError, RunError
from vla_rl.serving.messages import decode, encode

KEY_VARIABLE = "VLA_RL_API_KEY"
"""The key is no setting, because settings are written into run folders and reports."""

_LARGEST_ANSWER = 2**24
_FILES, _FILES_EACH, _OTHER_FILES = resource.RLIMIT_NOFILE, 4, 200  # a connection has a socket and a selector


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def allow_connections(wanted: int) -> int:
    """Raise this process's limit on open files as far as is needed and allowed. Return how many connections fit."""
    soft, hard = (math.inf if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(_FILES))
    if soft < (needed := min(_OTHER_FILES + _FILES_EACH * wanted, hard)):
        with suppress(ValueError, OSError):
            resource.setrlimit(_FILES, (int(needed), resource.getrlimit(_FILES)[1]))
            soft = needed
    return wanted if soft == math.inf else min(wanted, max(int(soft - _OTHER_FILES) // _FILES_EACH, 1))


def api_key() -> str:
    """Return the key from the environment, or "" if there is none."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} must be printable ASCII, since it travels in an HTTP header.")
    return key


class Client:
    """Connects at once, and keeps the server's `metadata`. Any failure raises `RunError`.

    `send` and `receive` are separate, so that the server can answer several connections in one batch.
    """

    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._timeout_s, self._stack = url, timeout_s, ExitStack()
        headers = {"Authorization": f"Api-Key {api_key()}"} if api_key() else None
        limits: dict[str, Any] = {"open_timeout": timeout_s, "close_timeout": 1, "max_size": _LARGEST_ANSWER}
        try:
            # openpi's server answers no ping while it infers, so `timeout_s` is the only deadline.
            opening = connect(
                url, additional_headers=headers, compression=None, proxy=None, ping_interval=None, **limits
            )
            self._socket = self._stack.enter_context(opening)
        except InvalidStatus as error:
            reason = (error.response.body or b"").decode(errors="replace").strip()[:200]
            raise RunError(f"The policy server at {url} refused the connection ({error}). {reason}") from error
        except TimeoutError as error:
            raise self._silent(timeout_s) from error
        except (OSError, WebSocketException) as error:
            raise RunError(f"No policy server answers at {url} ({error}). Start one with `vla-rl serve`.") from error
        self.metadata = self.receive()

    def send(self, message: Mapping[str, Any]) -> None:
        try:
            self._socket.send(encode(message))
        except (OSError, WebSocketException) as error:
            raise self._lost(error) from error

    def receive(self, timeout_s: float | None = None) -> dict[Any, Any]:
        """Return the next answer, waiting for `timeout_s` or else the connection's timeout."""
        timeout_s = timeout_s or self._timeout_s
        try:
            answer = self._socket.recv(timeout_s)
            if isinstance(answer, str):
                raise RunError(f"The policy server at {self._url} answered with an error: {answer[-2000:]}")
            return decode(answer)
        except TimeoutError as error:
            self.close()  # a late answer would be taken for the next one
            raise self._silent(timeout_s) from error
        except (OSError, WebSocketException, InputError) as error:
            raise self._lost(error) from error

    def close(self) -> None:
        self._stack.close()

    def _silent(self, waited_s: float) -> RunError:
        return RunError(
            f"The policy server at {self._url} was silent for {waited_s:g} s. If it is only slow, or is compiling its "
            "policy, raise policy.timeout_s. Otherwise look at its output, and check the address."
        )

    def _lost(self, cause: object) -> RunError:
        return RunError(f"The policy server at {self._url} is lost: {cause}. Look at its output, and start it again.")
