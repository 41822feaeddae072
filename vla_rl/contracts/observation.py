"""What a policy sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts.arrays import Array, concatenate, to_numpy


@dataclass(frozen=True)
class Observation:
    """A batch of B: upright, unmirrored uint8 RGB `[B, H, W, 3]` by camera role, state `[B, n]` by field.

    Frames are NumPy arrays, or tensors on the device of a simulator that runs in this process.

    For a policy with a history, `earlier` holds the same B episodes before each of the preceding actions,
    oldest first. An episode's first observation stands in for the time before it. Environments leave it empty.
    """

    images: Mapping[str, Array]
    state: Mapping[str, np.ndarray]
    instructions: tuple[str, ...]
    earlier: tuple[Observation, ...] = ()

    def __len__(self) -> int:
        return len(self.instructions)

    def take(self, rows: Sequence[int]) -> Observation:
        index = list(rows)
        return Observation(
            {role: frames[index] for role, frames in self.images.items()},
            {name: values[index] for name, values in self.state.items()},
            tuple(self.instructions[row] for row in index),
            tuple(each.take(index) for each in self.earlier),
        )

    @staticmethod
    def concat(parts: Sequence[Observation]) -> Observation:
        return Observation(
            {role: concatenate([part.images[role] for part in parts]) for role in parts[0].images},
            {name: np.concatenate([part.state[name] for part in parts]) for name in parts[0].state},
            tuple(text for part in parts for text in part.instructions),
            tuple(Observation.concat(moment) for moment in zip(*(part.earlier for part in parts))),
        )

    def on_host(self) -> Observation:
        """The same with NumPy frames."""
        images = {role: to_numpy(frames) for role, frames in self.images.items()}
        return Observation(images, self.state, self.instructions, tuple(each.on_host() for each in self.earlier))

    @property
    def nbytes(self) -> int:
        arrays = (*self.images.values(), *self.state.values())
        return sum(array.nbytes for array in arrays) + sum(each.nbytes for each in self.earlier)
