"""The short ways to add a simulator: one scene (`World`), or many that step together (`WorldBatch`)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np

from vla_rl.contracts.errors import InputError
from vla_rl.contracts.observation import Array, to_numpy
from vla_rl.contracts.specs import Episode


class Verdict(IntEnum):
    """What an action led to. False and True equal the first two."""

    GOING = 0
    SUCCESS = 1
    FAILURE = 2  # nothing more can be gained
    TIMEOUT = 3  # the simulator's own limit, where it comes before the task's `max_steps`
    DIVERGED = 4  # the physics broke down: a failure, which the run also counts by itself


class World(ABC):
    """One scene, which plays one episode at a time. Several live in one process, and each may get any task."""

    film_every: int = 1
    """Actions between the pictures of a filmed episode."""

    @abstractmethod
    def reset(self, episode: Episode) -> None:
        """Go to the start state that follows from `episode` alone, whatever ran before."""

    @abstractmethod
    def act(self, action: np.ndarray) -> bool | Verdict:
        """Execute one action `[D]`, which is within the spec's limits, without rendering. Return True for a success."""

    @abstractmethod
    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return frames `[H, W, 3]` by camera role and state `[n]` by field. It must not change what happens next."""

    def reward(self) -> float | None:
        """Return the reward of the latest action, which `reward=env` learns from. None: there is only success."""
        return None

    def picture(self) -> np.ndarray | None:
        """Return a frame `[H, W, 3]` for a video, or None. By default it is the cameras side by side."""
        return side_by_side(list(self.observe()[0].values()))

    def expert_action(self, imperfection: float) -> np.ndarray:
        """Return a scripted expert's next action `[D]`. See `Env.expert_actions`."""
        raise InputError("This simulator has no scripted expert. sim=tabletop has one.")

    def landmarks(self) -> np.ndarray:
        """Return `[2, 4]` labels for training perception. See `Env.landmarks`."""
        raise InputError("This simulator does not label its objects. sim=tabletop does.")

    def finish(self) -> None:  # noqa: B027 - optional
        """Called after an episode's last observation. The scene may release what it can load again."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the scene holds."""


class WorldBatch(ABC):
    """N scenes that step together. Any of them can be reset, and all that are due come in one call."""

    film_every: int = 1
    """Actions between the pictures of a filmed episode."""

    @abstractmethod
    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        """Start `episodes` in `slots`, and leave the other slots as they are."""

    @abstractmethod
    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        """Execute `actions` `[N, D]`, which are within the spec's limits, without rendering. Return verdicts `[N]`.

        Where `running` `[N]` is false, the action is zero and the outcome is ignored.
        """

    @abstractmethod
    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        """Return frames `[B, H, W, 3]` by camera role and state `[B, n]` by field. Never overwrite them later.

        Frames may be tensors, which then stay on their device. A slot whose episode ended in the latest `act` must show
        how it ended, even if the simulator has already reset it.
        """

    def rewards(self) -> Array | None:
        """Return the rewards `[N]` of the latest `act`, which `reward=env` learns from. None: there is only success."""
        return None

    def picture(self, slot: int) -> np.ndarray | None:
        """Return a frame `[H, W, 3]` for a video, or None. By default it is the cameras side by side."""
        return side_by_side([to_numpy(frames[0]) for frames in self.observe([slot])[0].values()])

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        """Return a scripted expert's next actions `[B, D]`. See `Env.expert_actions`."""
        raise InputError("This simulator has no scripted expert. sim=tabletop has one.")

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        """Return `[B, 2, 4]` labels for training perception. See `Env.landmarks`."""
        raise InputError("This simulator does not label its objects. sim=tabletop does.")

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the scenes hold."""


def side_by_side(frames: list[np.ndarray]) -> np.ndarray | None:
    """Return frames `[H, W, 3]` joined left to right, the shorter ones padded with black, or None for no frames."""
    if not frames:
        return None
    height = max(len(frame) for frame in frames)
    return np.concatenate([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames], axis=1)
