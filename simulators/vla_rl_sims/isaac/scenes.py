"""What Isaac Lab and Isaac Gym have in common, once neither resets by itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vla_rl.contracts import Array, InputError, unknown
from vla_rl_sims.mapping import leaves


class Scenes(ABC):
    """The copies of one task. A finished one stays as it ended, or idles on, until `reset` names it."""

    env: Any
    size: int
    action_size: int
    rate_hz: float | None  # None: the task does not say
    origins: np.ndarray | None = None  # [N, 3], where the copies share one world frame
    rewards: Array | None = None  # [N] of the latest step; None: the task defines no reward

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> None:
        """Start new episodes, from a seed for each slot."""

    @abstractmethod
    def step(self, actions: np.ndarray, seed: int) -> None:
        """Execute `actions` `[N, D]`. `seed` is for the task's noise."""

    @abstractmethod
    def results(self) -> dict[str, Any]:
        """The latest observation's groups, `extras`, and after a step `terminated` and `truncated`."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release the simulator."""

    def arrays(self, paths: Sequence[str]) -> dict[str, Array]:
        """Every result by path, and those of `paths` that are read only on demand."""
        found = {path: self.fetch(path) for path in paths}
        listed = {path: array for path, array in leaves(self.results()).items() if array.shape[:1] == (self.size,)}
        return {**listed, **{path: array for path, array in found.items() if array is not None}}

    def fetch(self, path: str) -> Array | None:
        """`env/NAME/...` is an attribute of the task. None for a path that is not read on demand."""
        root, *names = path.split("/")
        return self.follow(self.env, names, path) if root == "env" else None

    def follow(self, value: Any, names: Sequence[str], path: str) -> Array:
        for name in names:
            if isinstance(value, Mapping) and name in value:
                value = value[name]
            elif not isinstance(value, Mapping) and hasattr(value, name):
                value = getattr(value, name)
            else:
                known = value if isinstance(value, Mapping) else [each for each in dir(value) if each[0] != "_"]
                raise unknown(f"name in {path}:", name, map(str, known))
        value = getattr(value, "torch", value)  # Isaac Lab's data are views of Warp arrays
        if tuple(getattr(value, "shape", ()))[:1] != (self.size,):
            raise InputError(f"{path} is a {type(value).__name__}, but it must be an array with a row for each slot.")
        return value
