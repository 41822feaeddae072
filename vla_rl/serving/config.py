"""The `serve.*` settings."""

from dataclasses import dataclass

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require
from vla_rl.serving.client import KEY_VARIABLE, api_key, is_loopback

_SHORTEST_KEY = 16


@dataclass
class ServeConfig:
    host: str = "127.0.0.1"
    port: int = 8000  # 0: any that is free
    batch: int = 16  # the most observations in one call of the policy
    clients: int = 256  # the most connections
    message_mib: float = 16.0  # the largest message
    image_size: int | None = None  # of the square frames that clients send; null: as the policy was trained

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, "serve.port", self.port, "from 0 to 65535")
        for key in ("batch", "clients", "message_mib"):
            require(getattr(self, key) > 0, f"serve.{key}", getattr(self, key), "positive")
        size = self.image_size
        require(size is None or 8 <= size <= 4096, "serve.image_size", size, "from 8 to 4096, or null")

    def key(self) -> str:
        """Empty if clients need none."""
        if not is_loopback(self.host) and len(api_key()) < _SHORTEST_KEY:
            raise InputError(
                f"serve.host={self.host} is open to other machines, which needs a key. Set {KEY_VARIABLE} to at "
                f"least {_SHORTEST_KEY} random characters, here and for the clients, or keep serve.host=127.0.0.1."
            )
        return api_key()
