"""A policy as it is deployed: observations in, actions out."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class Overlap:
    """What is left of an earlier plan, with which the next one is to agree."""

    actions: np.ndarray  # [N, D]: the environment's actions from the present observation on
    executed: int  # from 0 to N: how many of them will have been executed when the next plan comes


Overlaps = Sequence[Overlap | None]


class Agent(Model):
    """A black box. It can be evaluated, and can be the base of `algo=residual`."""

    takes_overlaps: bool = False  # whether `plan` heeds them
    queues_actions: bool = False  # whether it keeps only actions for later calls, and plans anew without them

    @abstractmethod
    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        """The environment's actions `[B, chunk, D]`. Anything kept between calls goes in `memories[b].kept[self]`.

        If it raises, a server asks again row by row, with each memory's noise and entries as they were before. Of an
        entry that is a list, deque or dict the items are restored too, and of no other.
        """

    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        """All the actions `[B, chunk or more, D]` that it predicts from the present on.

        It stands in for a call of `act`, and in a row without an overlap it begins with the same actions.
        """
        return self.act(observation, memories)

    def _running_ahead(self, wrap: Callable[["Agent"], "Agent"]) -> "Agent":
        """This agent with `wrap` around its slow part, which a robot runs while earlier actions are executed."""
        return wrap(self)
