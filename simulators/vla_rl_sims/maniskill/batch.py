"""ManiSkill's sub-scenes as slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from vla_rl.contracts import Array, Episode, Verdict, WorldBatch
from vla_rl_sims.maniskill.instructions import refuse_other_words
from vla_rl_sims.maniskill.internals import Simulation
from vla_rl_sims.maniskill.observations import camera_roles, read_state


class ManiSkillBatch(WorldBatch):
    film_every = 2  # a picture of one slot draws them all

    def __init__(self, simulation: Simulation, words: str | None) -> None:
        """`words` are what the task must say in every episode. None: the settings replace what it says."""
        self.simulation, self._cameras, self._words = simulation, camera_roles(simulation), words
        self._seen: tuple[dict[str, torch.Tensor], dict[str, np.ndarray]] | None = None
        if simulation.size > 1:
            simulation.draw()  # allocates the cameras' buffers, which may not fit, before any weights load

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        self._seen = None
        self.simulation.reset({slot: episodes[row].start_seed % 2**32 for row, slot in enumerate(slots)})
        if self._words is not None:
            refuse_other_words(self.simulation.env, self._words, slots)

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        self._seen = None
        self.simulation.step(actions)
        info = self.simulation.info
        verdicts = torch.as_tensor(info["success"]).bool().reshape(-1) * int(Verdict.SUCCESS)
        if "fail" in info:  # with both, ManiSkill's own reward is 0
            verdicts[torch.as_tensor(info["fail"]).bool().reshape(-1)] = int(Verdict.FAILURE)
        return verdicts

    def rewards(self) -> Array | None:
        return self.simulation.rewards

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        if self._seen is None:
            self._seen = self.simulation.draw() if self._cameras else {}, read_state(self.simulation)
        (frames, state), rows = self._seen, list(slots)  # indexing by a list copies
        images = {role: frames[name][rows] for role, name in self._cameras.items()}
        return images, {name: values[rows] for name, values in state.items()}

    def close(self) -> None:
        self._seen = None
        self.simulation.close()
