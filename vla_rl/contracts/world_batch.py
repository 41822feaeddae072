"""The short way to add a simulator that steps many scenes at once, as those on a GPU do."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts.arrays import Array, to_numpy
from vla_rl.contracts.env import Env
from vla_rl.contracts.episode import Episode
from vla_rl.contracts.errors import InputError
from vla_rl.contracts.hosted import HostedConfig
from vla_rl.contracts.specs import EnvSpec
from vla_rl.contracts.world import side_by_side


class WorldBatch(ABC):
    """N slots that step together. Any of them can be reset, and all that are due come in one call."""

    film_every: int = 1
    """Actions between the pictures of a filmed episode."""

    @abstractmethod
    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        """Start `episodes` in `slots`, and leave the other slots as they are."""

    @abstractmethod
    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        """Execute `actions` `[N, D]`, within the spec's limits, without drawing. Return each slot's `Verdict`.

        Where `running` `[N]` is false, the action is zero and nothing that happens is looked at.
        """

    @abstractmethod
    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        """Frames `[B, H, W, 3]` by camera role and state `[B, n]` by field. Later calls must not overwrite them.

        Frames may be tensors, which then stay on their device. A slot whose episode ended in the latest `act`
        shows how it ended, even if the simulator has already reset it.
        """

    def picture(self, slot: int) -> np.ndarray | None:
        """A frame for people to watch, if there is any."""
        return side_by_side([to_numpy(frames[0]) for frames in self.observe([slot])[0].values()])

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        """See `Env.expert_actions`."""
        raise InputError("This simulator has no scripted expert. sim=tabletop has one.")

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        """See `Env.landmarks`."""
        raise InputError("This simulator does not label its objects. sim=tabletop does.")

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the scenes hold."""


@dataclass
class WorldBatchConfig(HostedConfig):
    """Settings of a simulator that is a `WorldBatch`. Unless `sim.workers` says otherwise, there is one batch."""

    @abstractmethod
    def make_batch(self, size: int) -> WorldBatch:
        """Build `size` slots."""

    def batched(self) -> bool:
        """False where the simulator can only make batches of one. They are then spread over a worker per core."""
        return True

    def exemptions(self) -> dict[str, str]:
        return {"stepping_apart": "all slots step together"} if self.batched() else {}

    def _on_gpu(self, spec: EnvSpec) -> bool | None:
        """Whether `spec` was described for a GPU. None: the simulator does not choose by the GPUs that it sees."""
        return None

    def _describe_apart(self) -> None:
        """Work the spec out anew, for the GPUs that this process sees, in another that takes its GPU memory along."""
        from vla_rl.rollout.process import ask_once

        if getattr(self, "device", "cpu") != "cpu":
            spec = ask_once(self, "describe", self._interpreter() or sys.executable)
            vars(self)["_described"] = repr(self), spec

    def _count_groups(self) -> int:
        return 1  # a slot that is left out of a step is over

    def _default_workers(self) -> int:
        return 0 if self.batched() else super()._default_workers()

    def _host(self, slots: int) -> Env:
        from vla_rl.rollout.local import LocalEnv
        from vla_rl.rollout.lockstep import BatchOfOne, LockstepEnv

        spec = self.spec()
        if self.batched():
            return LockstepEnv(self.make_batch(slots), spec, slots)
        return LocalEnv(lambda: BatchOfOne(self.make_batch(1)), spec, slots)
