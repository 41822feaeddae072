"""Hosting simulators: in this process, in workers, or under another Python. Importing it needs only NumPy."""

from vla_rl.envs.config import HostedConfig, WorldBatchConfig, WorldConfig
from vla_rl.envs.local import ChunkEnv, RunningEpisode
from vla_rl.envs.side_environment import SideEnvironment, cache_folder, installed_version

__all__ = [
    "ChunkEnv",
    "HostedConfig",
    "RunningEpisode",
    "SideEnvironment",
    "WorldBatchConfig",
    "WorldConfig",
    "cache_folder",
    "installed_version",
]
