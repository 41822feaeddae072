"""The policy server, and what a client needs in order to talk to it."""

from vla_rl.serving.client import Client, allow_connections, is_loopback
from vla_rl.serving.messages import PROTOCOL, Inputs, write_overlap
from vla_rl.serving.openpi import DROID, LIBERO, OPENPI_DROID, OPENPI_LIBERO, as_droid, as_libero

__all__ = [
    "DROID",
    "LIBERO",
    "OPENPI_DROID",
    "OPENPI_LIBERO",
    "PROTOCOL",
    "Client",
    "Inputs",
    "allow_connections",
    "as_droid",
    "as_libero",
    "is_loopback",
    "write_overlap",
]
