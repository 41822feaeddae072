"""An environment of one `WorldBatch` in this process."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from vla_rl.contracts import EnvSpec, Episode, Observation, Verdict, World, WorldBatch
from vla_rl.contracts.arrays import to_numpy
from vla_rl.rollout.chunks import ChunkEnv, Running, as_verdict


class LockstepEnv(ChunkEnv):
    """Time passes in every slot at once, so an episode that is left out of a step is over."""

    def __init__(self, batch: WorldBatch, spec: EnvSpec, slots: int) -> None:
        super().__init__(spec, slots)
        self._batch = batch

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        batch = self._batch
        batch.reset(list(slots), list(episodes))
        for row, slot in enumerate(slots):
            self._running[slot] = Running(self.spec.task_of(episodes[row]), batch.film_every if slot in film else None)
            self._running[slot].film(partial(batch.picture, slot))
        return self._observe_first(slots, self._observe)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return self._batch.expert_actions(list(slots), imperfection)

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return self._batch.landmarks(list(slots))

    def close(self) -> None:
        self._batch.close()

    def _execute(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        for slot in self._running.keys() - set(slots):
            self._running[slot].verdict = self._running[slot].verdict or Verdict.TIMEOUT
        running, chunk = [self._running[slot] for slot in slots], actions.shape[1]
        unobserved = [each.unobserved(chunk, frames) for each in running]
        trails: list[list[Observation]] = [[] for _ in slots]
        last_seen, last_rows = [], []
        going = list(range(len(slots)))
        for time in range(chunk):
            verdicts = self._act([slots[row] for row in going], actions[going, time])
            for row in going:
                running[row].count(verdicts[slots[row]])
                running[row].film(partial(self._batch.picture, slots[row]))
            # A slot goes on moving after its end, so its last observation is taken now or never.
            stopping = [row for row in going if running[row].verdict or time == chunk - 1]
            going = [row for row in going if not running[row].verdict and time < chunk - 1]
            if stopping:
                last_seen.append(self._observe_last([slots[row] for row in stopping], self._observe))
                last_rows += stopping
            if watched := [row for row in going if time >= unobserved[row]]:
                seen = self._observe([slots[row] for row in watched])
                for place, row in enumerate(watched):
                    trails[row].append(seen.take([place]))
            if not going:
                break
        if len(last_seen) == 1:
            return last_seen[0], trails
        return Observation.concat(last_seen).take(np.argsort(last_rows).tolist()), trails

    def _act(self, slots: list[int], actions: np.ndarray) -> np.ndarray:
        everyone, running = np.zeros((self.slots, actions.shape[1]), np.float32), np.zeros(self.slots, bool)
        everyone[slots], running[slots] = actions, True
        return to_numpy(self._batch.act(everyone, running))

    def _observe(self, slots: Sequence[int]) -> Observation:
        return self._observation(slots, *self._batch.observe(list(slots)))


class BatchOfOne(World):
    def __init__(self, batch: WorldBatch) -> None:
        self._batch, self.film_every = batch, batch.film_every

    def reset(self, episode: Episode) -> None:
        self._batch.reset([0], [episode])

    def act(self, action: np.ndarray) -> Verdict:
        return as_verdict(self._batch.act(action[None], np.ones(1, bool))[0])

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        images, state = ({name: to_numpy(rows[0]) for name, rows in part.items()} for part in self._batch.observe([0]))
        return images, state

    def picture(self) -> np.ndarray | None:
        return self._batch.picture(0)

    def expert_action(self, imperfection: float) -> np.ndarray:
        return self._batch.expert_actions([0], imperfection)[0]

    def landmarks(self) -> np.ndarray:
        return self._batch.landmarks([0])[0]

    def close(self) -> None:
        self._batch.close()
