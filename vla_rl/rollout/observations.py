"""Observations by row number, in arrays that are allocated once."""

import numpy as np

from vla_rl.contracts import Observation


class ObservationStore:
    """Thousands of small copies, made between a model's large temporaries, would keep the heap from reusing those."""

    def __init__(self, like: Observation, rows: int) -> None:
        self._images, self._state = (
            {name: np.empty((rows, *array.shape[1:]), array.dtype) for name, array in part.items()}
            for part in (like.images, like.state)
        )
        self._instructions = [""] * rows
        self._earlier = [ObservationStore(moment, rows) for moment in like.earlier]

    def __setitem__(self, rows: list[int], observation: Observation) -> None:
        for ours, theirs in ((self._images, observation.images), (self._state, observation.state)):
            for name, array in ours.items():
                array[rows] = theirs[name]
        for row, text in zip(rows, observation.instructions, strict=True):
            self._instructions[row] = text
        for store, moment in zip(self._earlier, observation.earlier, strict=True):
            store[rows] = moment

    def __getitem__(self, rows: list[int]) -> Observation:
        return Observation(
            {role: frames[rows] for role, frames in self._images.items()},
            {name: values[rows] for name, values in self._state.items()},
            tuple(self._instructions[row] for row in rows),
            tuple(store[rows] for store in self._earlier),
        )
