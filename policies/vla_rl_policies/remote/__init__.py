"""A policy that runs behind a server."""

from vla_rl_policies.remote.config import RemoteConfig

__all__ = ["RemoteConfig"]
