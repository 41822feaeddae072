"""Joining a Ray cluster or starting one. The only module that touches Ray's private names."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray
from ray._private import node, ray_constants
from ray.exceptions import AuthenticationError

from vla_rl.contracts import InputError, RunError

_KNOCK_S = 10.0


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the caller has made is used, and kept."""
    if ray.is_initialized():
        yield
        return
    try:
        if address is None:
            _start()
        else:
            _join(address)
        yield
    finally:
        ray.shutdown()


@contextmanager
def confined() -> Iterator[None]:
    """Nodes that are started within it have a loopback address, and no dashboard process.

    Even with the dashboard and usage statistics off, that process asks cloud metadata addresses and sends a report.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    variables["RAY_worker_niceness"] = "0"  # they are the job, so they do not give way to other programs
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server", lambda self, **_: None),
    ):
        yield


def _start() -> None:
    try:
        with confined():
            ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises the bare class
        raise RunError(f"Ray did not start. It allows itself only seconds, so try again. ({error})") from error


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _KNOCK_S).close()
        ray.init(address, logging_level=logging.WARNING)
    except AuthenticationError as error:  # an OSError too
        raise InputError(
            f"The Ray cluster at runtime.address={address} needs its token, and this machine has none or another. "
            "Copy ~/.ray/auth_token from the head, or set RAY_AUTH_TOKEN to what `ray get-auth-token` prints there. "
            f"Ray says: {error.message}"
        ) from error
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at runtime.address={address}. Give the HOST:PORT that `ray start --head` "
            "printed, or leave it out for a cluster on this machine alone."
        ) from error
