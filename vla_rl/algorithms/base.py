"""The algorithm contract: all that the training loop knows about learning."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from vla_rl.contracts import Env
from vla_rl.contracts.errors import require
from vla_rl.rollout.play import Outcome
from vla_rl.sampling.base import Sampler


@dataclass(frozen=True)
class Iteration:
    outcomes: list[Outcome]
    reward: float  # summed over the episodes
    metrics: dict[str, float]
    seconds: dict[str, float]  # by phase
    caveat: str | None = None  # said once, however often it comes


class Algorithm(ABC):
    """All randomness follows from the seed and the iteration's number, so `state` need hold none."""

    def prepare(self, env: Env) -> tuple[str, ...]:
        """Refuse a plan that cannot work, before anything is written. Returns what the user should know."""
        return ()

    @abstractmethod
    def iterate(self, env: Env, number: int, on_finish: Callable[[Outcome], None]) -> Iteration:
        """Act and learn once. The first iteration is number 0."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """What resuming needs besides the policy's weights."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Tensor]) -> None: ...


@dataclass
class AlgorithmConfig(ABC):
    """The `algo.*` settings. An algorithm is a subclass, named by `algo._target_`."""

    iterations: int = 180
    episodes: int = 128  # per iteration
    patience: int | None = 5  # iterations in a row with no reward that stop the run; null: never

    def __post_init__(self) -> None:
        self.require_positive("iterations", "episodes", "patience")

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """Keys that this class has too, but whose values do not suit it if they were chosen for `other`."""
        return ()

    def require_positive(self, *keys: str) -> None:
        for key in keys:
            value = getattr(self, key)
            require(value is None or value > 0, f"algo.{key}", value, "positive")

    @abstractmethod
    def build(self, sampler: Sampler, seed: int) -> Algorithm:
        """Call it while the policy has its starting weights."""
