"""The `serve.*` settings."""

from dataclasses import dataclass

from vla_rl.contracts import InputError
from vla_rl.contracts.ranges import MAX_BATCH, MAX_PIXELS, bounded
from vla_rl.serving.client import KEY_VARIABLE, api_key, is_loopback

_SHORTEST_KEY = 16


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
        """Empty if clients need none."""
        if not is_loopback(self.host) and len(api_key()) < _SHORTEST_KEY:
            raise InputError(
                f"serve.host={self.host} is open to other machines, which needs a key. Set {KEY_VARIABLE} to at "
                f"least {_SHORTEST_KEY} random characters, here and for the clients, or keep serve.host=127.0.0.1."
            )
        return api_key()
