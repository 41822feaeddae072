"""The short way to add a CPU simulator: write one scene, and get batches, chunks and workers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from vla_rl.contracts.env import Env
from vla_rl.contracts.episode import Episode
from vla_rl.contracts.errors import InputError
from vla_rl.contracts.hosted import HostedConfig
from vla_rl.contracts.ranges import MAX_BATCH, bounded


class Verdict(IntEnum):
    """What an action led to. False and True equal the first two."""

    GOING = 0
    SUCCESS = 1
    FAILURE = 2  # nothing more can be gained
    TIMEOUT = 3  # the simulator's own limit, where it comes before the task's `max_steps`
    DIVERGED = 4  # the physics broke down: a failure, which the run also counts by itself


class World(ABC):
    """One slot. Several live in one process, and each may be given any task of the suite."""

    film_every: int = 1
    """Actions between the pictures of a filmed episode."""

    @abstractmethod
    def reset(self, episode: Episode) -> None:
        """Go to the start state that follows from `episode` alone, whatever ran before."""

    @abstractmethod
    def act(self, action: np.ndarray) -> bool | Verdict:
        """Execute one action `[D]`, within the spec's limits, without drawing. True is a success, and ends it."""

    @abstractmethod
    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Frames by camera role and state by field. Observing must not change what happens next."""

    def picture(self) -> np.ndarray | None:
        """A frame for people to watch, if there is any."""
        return side_by_side(list(self.observe()[0].values()))

    def expert_action(self, imperfection: float) -> np.ndarray:
        """See `Env.expert_actions`."""
        raise InputError("This simulator has no scripted expert. sim=tabletop has one.")

    def landmarks(self) -> np.ndarray:
        """See `Env.landmarks`."""
        raise InputError("This simulator does not label its objects. sim=tabletop does.")

    def finish(self) -> None:  # noqa: B027 - optional
        """Its episode is over, and is drawn no more. It may let go of what it can load again."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the scene holds."""


@dataclass
class WorldConfig(HostedConfig):
    """Settings of a simulator made of `World`s."""

    # Of slots, each with a batch of its own. One is simulated while the policy acts for another.
    groups: int = bounded(1, ge=1, le=MAX_BATCH)

    @abstractmethod
    def make_world(self) -> World:
        """Build one slot."""

    def _count_groups(self) -> int:
        return self.groups

    def _host(self, slots: int) -> Env:
        from vla_rl.rollout.local import LocalEnv

        return LocalEnv(self.make_world, self.spec(), slots)


def side_by_side(frames: list[np.ndarray]) -> np.ndarray | None:
    """Frames `[H, W, 3]` in a row, the lower ones padded with black."""
    if not frames:
        return None
    height = max(len(frame) for frame in frames)
    return np.concatenate([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames], axis=1)
