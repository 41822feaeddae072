"""An environment of `World`s in this process."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from vla_rl.contracts import EnvSpec, Episode, Observation, World
from vla_rl.rollout.chunks import ChunkEnv, Running


class LocalEnv(ChunkEnv):
    def __init__(self, make_world: Callable[[], World], spec: EnvSpec, slots: int) -> None:
        super().__init__(spec, slots)
        self._make_world = make_world
        self._worlds: dict[int, World] = {}  # built on first use, so idle slots cost nothing

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        for row, slot in enumerate(slots):
            if slot not in self._worlds:
                self._worlds[slot] = self._make_world()
            world = self._worlds[slot]
            world.reset(episodes[row])
            self._running[slot] = Running(self.spec.task_of(episodes[row]), world.film_every if slot in film else None)
            self._running[slot].film(world.picture)
        return self._observe_first(slots, self._observe)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return np.stack([self._worlds[slot].expert_action(imperfection) for slot in slots])

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return np.stack([self._worlds[slot].landmarks() for slot in slots])

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()

    def _execute(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        trails: list[list[Observation]] = [[] for _ in slots]
        for row, slot in enumerate(slots):
            world, running = self._worlds[slot], self._running[slot]
            unobserved = running.unobserved(actions.shape[1], frames)
            for time, action in enumerate(actions[row]):
                if time > unobserved:
                    trails[row].append(self._observe([slot]))
                running.count(world.act(action))
                running.film(world.picture)
                if running.verdict:
                    break
        last = self._observe_last(slots, self._observe)
        for slot in slots:
            if self._running[slot].verdict:
                self._worlds[slot].finish()
        return last, trails

    def _observe(self, slots: Sequence[int]) -> Observation:
        seen = [self._worlds[slot].observe() for slot in slots]
        for each in seen:  # one by one, since unequal shapes cannot be stacked
            self._check_shapes(*({name: np.asarray(values)[None] for name, values in part.items()} for part in each))
        images = {role: np.array([each[0][role] for each in seen]) for role in self.spec.cameras}
        state = {name: np.array([each[1][name] for each in seen]) for name in self.spec.state}
        return self._observation(slots, images, state)
