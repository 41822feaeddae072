"""A policy as it is deployed: observations in, actions out."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl.contracts import Observation
from vla_rl.policy.base import Model


@dataclass(frozen=True)
class Memory:
    """What belongs to one episode. Whoever plays the episode makes it at the start, and drops it at either ending."""

    rng: np.random.Generator  # the only source of the episode's policy noise
    kept: dict["Agent", Any] = field(default_factory=dict)  # by agent, since one may stand on another


class Agent(Model):
    """A black box. It can be evaluated, and can be the base of `algo=residual`."""

    @abstractmethod
    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        """The environment's actions `[B, chunk, D]`. Anything kept between calls goes in `memories[b].kept[self]`.

        If it raises, a server asks again row by row, with each memory's noise and entries as they were before. Of an
        entry that is a list, deque or dict the items are restored too, and of no other.
        """
