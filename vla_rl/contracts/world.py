"""The short way to add a CPU simulator: write one scene, and get batches, chunks and workers."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts.env import Env, SimConfig
from vla_rl.contracts.episode import Episode
from vla_rl.contracts.errors import InputError, require


class World(ABC):
    """One slot. Several live in one process, and each may be given any task of the suite."""

    film_every: int = 1
    """Actions between the pictures of a filmed episode."""

    @abstractmethod
    def reset(self, episode: Episode) -> None:
        """Go to the start state that follows from `episode` alone, whatever ran before."""

    @abstractmethod
    def act(self, action: np.ndarray) -> bool:
        """Execute one action `[D]` in [-1, 1] without drawing. True means success, which ends the episode."""

    @abstractmethod
    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Frames by camera role and state by field. Observing must not change what happens next."""

    def picture(self) -> np.ndarray:
        """A frame for people to watch."""
        return np.concatenate(list(self.observe()[0].values()), axis=1)

    def expert_action(self, imperfection: float) -> np.ndarray:
        """See `Env.expert_actions`."""
        raise InputError("This simulator has no scripted expert. sim=tabletop has one.")

    def landmarks(self) -> np.ndarray:
        """See `Env.landmarks`."""
        raise InputError("This simulator does not label its objects. sim=tabletop does.")

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the scene holds."""


@dataclass
class WorldConfig(SimConfig):
    """Settings of a simulator made of `World`s. It is copied to each worker, which never imports torch."""

    workers: int | None = None  # processes; 0: this process; null: one per core, at most one per slot
    slots: int = 8  # episodes that run at once, over all workers
    timeout_s: float = 600.0  # a worker that is silent for longer stops the run

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.workers is None or self.workers >= 0, "sim.workers", self.workers, "0 or more")
        require(self.slots > 0, "sim.slots", self.slots, "at least 1")
        require(self.timeout_s > 0, "sim.timeout_s", self.timeout_s, "positive")

    @abstractmethod
    def make_world(self) -> World:
        """Build one slot."""

    def worker_environment(self) -> dict[str, str]:
        """Environment variables that a worker needs from its start."""
        return {}

    def open(self) -> Env:
        from vla_rl.rollout.local import LocalEnv
        from vla_rl.rollout.pool import WorkerPool

        workers = min(usable_cores() if self.workers is None else self.workers, self.slots)
        return WorkerPool(self, workers) if workers else LocalEnv(self, self.spec(), self.slots)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
