"""Copies of a Gymnasium environment as slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vla_rl.contracts import Episode, Verdict, WorldBatch
from vla_rl.contracts.arrays import Array
from vla_rl_sims.gymnasium.copies import Copies
from vla_rl_sims.gymnasium.observations import Observer
from vla_rl_sims.mapping import as_flags

TERMINATED = "terminated"
"""As `sim.success`: every termination is a success."""


class GymnasiumBatch(WorldBatch):
    def __init__(self, copies: Copies, observer: Observer, success: str) -> None:
        self._copies, self._observer, self._success = copies, observer, success

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        # Many environments hand the seed on to generators that take 32 bits, signed or not.
        self._copies.reset({slot: episodes[row].start_seed % 2**31 for row, slot in enumerate(slots)})

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        outcome = self._copies.step(rescaled(actions, self._copies.action_space))
        absent = np.zeros(len(actions), bool)
        success = outcome.terminated if self._success == TERMINATED else outcome.info.get(self._success, absent)
        endings = [as_flags(success, self._success), outcome.terminated, outcome.truncated]
        return np.select(endings, [Verdict.SUCCESS, Verdict.FAILURE, Verdict.TIMEOUT], Verdict.GOING)

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        return self._observer.read(slots)

    def close(self) -> None:
        self._copies.close()


def rescaled(actions: np.ndarray, box: Any) -> np.ndarray:
    """`[N, D]` in [-1, 1] as `[N, *box.shape]` within the box."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    scaled = (low + high) / 2 + actions.reshape(-1, *box.shape) * (high - low) / 2
    return np.clip(scaled, low, high).astype(box.dtype)
