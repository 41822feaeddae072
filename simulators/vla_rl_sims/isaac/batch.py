"""Verdicts and observations of an Isaac task, as the settings map them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from vla_rl.contracts import Array, EnvSpec, Episode, InputError, Verdict, WorldBatch, derive_seed, require, to_numpy
from vla_rl_sims.isaac.scenes import Scenes
from vla_rl_sims.isaac.sizes import check_sizes
from vla_rl_sims.mapping import ObservationMap, as_flags


class IsaacBatch(WorldBatch):
    def __init__(self, scenes: Scenes, mapping: ObservationMap, success: str, spec: EnvSpec) -> None:
        self._scenes, self._mapping, self._success = scenes, mapping, success
        self._noise_seed = 0
        self.film_every = max(1, round(spec.action.rate_hz / 10))  # a picture draws every slot
        self._try_out(spec)

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        self._noise_seed = derive_seed(*(episode.noise_seed(0) for episode in episodes))
        self._scenes.reset({slot: episode.start_seed for slot, episode in zip(slots, episodes)})

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        self._noise_seed = derive_seed(self._noise_seed)
        self._scenes.step(actions, self._noise_seed)
        arrays = self._scenes.arrays([self._success])
        flags = [self._flags(arrays, path) for path in (self._success, "terminated", "truncated")]
        return np.select(flags, [Verdict.SUCCESS, Verdict.FAILURE, Verdict.TIMEOUT], Verdict.GOING)

    def rewards(self) -> Array | None:
        rewards = self._scenes.rewards
        return None if rewards is None else rewards.reshape(-1)

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        return self._mapping.read(self._observation(), slots)

    def close(self) -> None:
        self._scenes.close()

    def _observation(self) -> dict[str, Array]:
        return self._scenes.arrays(sorted(self._mapping.paths))

    def _flags(self, arrays: Mapping[str, Array], path: str) -> np.ndarray:
        single = [name for name, array in arrays.items() if np.prod(array.shape) == self._scenes.size]
        if path not in single:
            raise InputError(f"sim.success names '{path}', but the task's flags are: {', '.join(single)}.")
        return as_flags(to_numpy(arrays[path]).reshape(-1), path)

    def _try_out(self, spec: EnvSpec) -> None:
        """One reset and one step, so that a wrong mapping is refused before any weights load."""
        scenes = self._scenes
        expected = f"{scenes.action_size}, the size of the task's actions"
        require(spec.action.size == scenes.action_size, "sim.action.size", spec.action.size, expected)
        scenes.reset(dict.fromkeys(range(scenes.size), 0))
        check_sizes(spec, *self._mapping.sizes(self._observation()), scenes.rate_hz)
        if "eef_pos" in spec.state and scenes.origins is not None:
            _refuse_world_frame(self.observe(range(scenes.size))[1]["eef_pos"], scenes.origins)
        self.act(np.zeros((scenes.size, scenes.action_size), np.float32), np.ones(scenes.size, bool))


def _refuse_world_frame(positions: np.ndarray, origins: np.ndarray) -> None:
    """Every slot has the same start, so `positions` `[N, 3]` can differ only by the slots' origins."""
    if np.ptp(positions - origins, axis=0).max() < np.ptp(positions, axis=0).max() / 2:
        raise InputError(
            "sim.state.eef_pos is in the world's frame, where every slot has another origin. Name a position "
            "from the slot's origin, or one of the scene, such as scene/ee_frame/target_pos_w[0:3]."
        )
