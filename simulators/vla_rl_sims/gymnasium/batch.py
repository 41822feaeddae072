"""Copies of a Gymnasium environment as slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from vla_rl.contracts import Array, EnvSpec, Episode, RunError, Verdict, WorldBatch, derive_seed
from vla_rl_sims.gymnasium.actions import for_box
from vla_rl_sims.gymnasium.copies import Copies, Outcome
from vla_rl_sims.gymnasium.observations import Observer, texts

TERMINATED = "terminated"
"""As `sim.success`: every termination is a success."""
NO_SUCCESS = "not reported"
"""In the protocol, in place of a path: the task has only a reward, and no episode succeeds."""

_SEEDS = 2**31  # many environments hand the seed on to generators that take 32 bits, signed or not
_MOST_DRAWS = 20_000


class GymnasiumBatch(WorldBatch):
    def __init__(self, copies: Copies, observer: Observer, spec: EnvSpec, words: str | None) -> None:
        """`words` is the path of the instruction in the observation, if it is there."""
        self._copies, self._observer, self._spec, self._words = copies, observer, spec, words
        self._success = spec.protocol["success"]
        self._told: dict[int, str] = {}  # by slot
        self._rewards: np.ndarray | None = None

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        """Where the environment draws its own instruction, an episode takes the first of its seeds to draw its task."""
        starting = dict(zip(slots, episodes))
        self._copies.reset({slot: episode.start_seed % _SEEDS for slot, episode in starting.items()})
        if self._words is None:
            return
        self._told.update({slot: self._spec.task_of(episode).instruction for slot, episode in starting.items()})
        for draw in range(_MOST_DRAWS):
            said = texts(self._copies, self._words)
            if not (others := [slot for slot in slots if said[slot] != self._told[slot]]):
                return
            self._copies.reset({slot: derive_seed(starting[slot].start_seed, draw) % _SEEDS for slot in others})
        raise RunError(
            f"In {_MOST_DRAWS} resets, {self._spec.suite} did not give the instruction '{self._told[others[0]]}' "
            "again. Draw instructions from np_random, or choose others with sim.tasks."
        )

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        outcome = self._copies.step(for_box(actions, self._spec.action, self._copies.action_space))
        self._rewards, success = outcome.rewards, self._succeeded(outcome)
        ended = success | outcome.terminated | outcome.truncated
        if self._words is not None:
            self._refuse_new_words(self._words, running & ~ended)
        diverged = ended & self._observer.not_finite() if ended.any() else ended
        verdicts = [Verdict.DIVERGED, Verdict.SUCCESS, Verdict.FAILURE, Verdict.TIMEOUT]
        return np.select([diverged, success, outcome.terminated, outcome.truncated], verdicts, Verdict.GOING)

    def rewards(self) -> Array | None:
        return self._rewards

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        return self._observer.read(slots)

    def close(self) -> None:
        self._copies.close()

    def _succeeded(self, outcome: Outcome) -> np.ndarray:
        if self._success == NO_SUCCESS:
            return np.zeros_like(outcome.terminated)
        return outcome.terminated if self._success == TERMINATED else outcome.flags(self._success)

    def _refuse_new_words(self, path: str, going: np.ndarray) -> None:
        said = texts(self._copies, path)
        for slot in np.flatnonzero(going).tolist():
            if said[slot] != self._told[slot]:
                raise RunError(
                    f"The instruction of {self._spec.suite} changed from '{self._told[slot]}' to '{said[slot]}' within "
                    "an episode, and a policy is told only one. Set sim.instruction to words for the whole episode."
                )
