"""The algorithm contract: all that the training loop knows about learning."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from vla_rl.contracts import Env, EnvSpec, bounded
from vla_rl.contracts.errors import MAX_EPISODES
from vla_rl.data.config import DataConfig
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.policy import Agent, Model, PolicyConfig
from vla_rl.rollout.play import Outcome
from vla_rl.sampling.base import SamplerConfig

StateDict = dict[str, dict[str, Tensor]]


def flatten_state(parts: StateDict) -> dict[str, Tensor]:
    return {f"{part}:{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def unflatten_state(state: Mapping[str, Tensor]) -> StateDict:
    parts: StateDict = defaultdict(dict)
    for key, tensor in state.items():
        part, name = key.split(":", 1)
        parts[part][name] = tensor
    return parts


@dataclass(frozen=True)
class Setup:
    """What an algorithm starts from."""

    spec: EnvSpec
    policy: PolicyConfig
    sampler: SamplerConfig
    data: DataConfig | None  # demonstrations
    seed: int
    device: torch.device
    replay: Path  # a folder of the algorithm's own, which it must not make before its first iteration
    # A robot's thread-safe emergency hold, which takes the reason. With it, acting must not wait for updates.
    halt: Callable[[str], None] | None = None
    ranks: LearnerGroup = SINGLE_RANK
    validates: bool = False  # whether `val` episodes choose the policy that the run keeps


@dataclass(frozen=True)
class Iteration:
    outcomes: list[Outcome]
    reward: float  # summed over the episodes
    metrics: dict[str, float]
    seconds: dict[str, float]  # by phase
    caveat: str | None = None  # said once, however often it comes


class Algorithm(ABC):
    """All randomness follows from the seed and the iteration's number, so `state` need hold none."""

    policy: Model  # what learns, and is saved
    agent: Agent  # the same as it is evaluated
    shards = 0  # learners among whom the `divisible` part of its state is divided; 0: it has none
    deploys_only_gains = False  # whether `policy` leaves out what has not beaten the start, whatever exploring does

    def prepare(self, env: Env) -> tuple[str, ...]:
        """Refuse a plan that cannot work, before anything is written. Returns what the user should know."""
        return ()

    def chosen(self) -> dict[str, int]:
        """The sizes that `prepare` fitted to the machine, for the run's record."""
        return {}

    @abstractmethod
    def iterate(self, env: Env, number: int, on_finish: Callable[[Outcome], None]) -> Iteration:
        """Act and learn once. The first iteration is number 0."""

    def iterations_left(self) -> int | None:
        """About how many more a budget of the algorithm's own allows, and 0 only if none. None: it has no budget."""
        return None

    def warming_up(self, done: int) -> str | None:
        """The key that has kept the loaded policy, that of `done` iterations, as it began, if one has."""
        return None

    def describe_change(self) -> str | None:
        """How the loaded policy differs from the start, if a sentence can say it."""
        return None

    def checkpointed(self) -> None:  # noqa: B027 - optional
        """The last `state` is on disk, so what neither it nor the one before needs can go."""

    def missing(self, state: Mapping[str, Tensor]) -> tuple[list[str], int]:
        """The faults of those files of its own that `state` refers to, and how many it refers to. Changes nothing."""
        return [], 0

    def settle(self) -> None:  # noqa: B027 - optional
        """Wait for the updates that are due, and give `policy` their result."""

    def close(self) -> None:  # noqa: B027 - optional
        """End whatever runs beside the caller. `policy` and `agent` stay usable, and closing again does nothing."""

    def divisible(self, name: str) -> bool:
        """Whether `state` gives, and `load_state` takes, only this learner's rows of that tensor."""
        return False

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """What resuming needs besides the policy's weights. Read those afterwards: it may bring them up to date."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Tensor]) -> None: ...


@dataclass
class AlgorithmConfig(ABC):
    """The `algo.*` settings. An algorithm is a subclass, named by `algo._target_`."""

    takes_demonstrations: ClassVar[bool] = False
    distributes: ClassVar[bool] = False  # whether it heeds `Setup.ranks`, and can explore through inference actors

    iterations: int = bounded(180, ge=1)
    episodes: int = bounded(128, ge=1, le=MAX_EPISODES)  # per iteration
    patience: int | None = bounded(5, ge=1)  # iterations in a row with no reward that stop the run; null: never

    def __post_init__(self) -> None:  # noqa: B027 - optional
        """Refuse keys that do not go together."""

    def most_episodes(self) -> int:
        """That one iteration can play."""
        return self.episodes

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """Keys that this class has too, but whose values do not suit it if they were chosen for `other`."""
        return ()

    @abstractmethod
    def start(self, setup: Setup) -> Algorithm:
        """Load what is needed, and refuse what does not fit. Writes nothing."""
