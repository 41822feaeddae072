"""The policy contract. A policy holds no RL code."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.contracts import Conventions, Observation
from vla_rl.policy.batch import Batch


class Policy(nn.Module, ABC):
    """An encoder and one head, with the conversions on both sides of them. Derive from one of the heads.

    observation -> `encode` (frozen, kept) -> `condition` (trainable, once) -> context -> `forward` (the head)

    Exactly the trained parameters require gradients, and they are float32. The module stays in eval
    mode: dropout would make the learner score another distribution than the one that acted.
    """

    label: str  # for people: what this is and where it came from
    conventions: Conventions
    horizon: int  # H: actions predicted per observation
    width: int  # W: the head's action width; the first `conventions.action.size` coordinates are real
    chunk: int  # C <= H - lead: actions executed per observation
    feature_size: int
    history: int = 1  # observations that it sees: the present one, and `Observation.earlier`
    lead: int = 0  # predicted actions that lie before the present, and are not executed
    caveats: tuple[str, ...] = ()  # sentences that a run prints and its report shows
    reduced_precision: bool = False  # whether 16-bit arithmetic lies between observation and head output

    @abstractmethod
    def encode(self, observation: Observation) -> Batch:
        """All the work that depends on no trained weight, done once per observation and without gradients.

        The shapes, but for the batch axis, are the same for all the tasks that the policy was loaded for.
        """

    def condition(self, encoded: Any) -> Batch:
        """The context: `encoded` after the trainable work that all calls of the head share, if there is any."""
        return encoded

    @abstractmethod
    def features(self, context: Any) -> Tensor:
        """float32 `[B, feature_size]` of about unit scale, for a critic. No gradient is taken through them."""

    @abstractmethod
    def to_env(self, actions: Tensor, context: Any) -> Tensor:
        """The head's actions `[B, H, W]` as the environment's `[B, H, D]`."""

    @abstractmethod
    def from_env(self, actions: Tensor, context: Any) -> Tensor:
        """The inverse of `to_env`, for learning from demonstrations."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Fill the empty `folder` so that it is a valid `policy.path`, losing nothing."""

    def export(self, folder: Path) -> None:
        """Fill the empty `folder` so that the model's home library loads it too, with any adapters merged."""
        self.save(folder)

    def augment(self, encoded: Any, generator: torch.Generator) -> Batch:
        """`encoded` (on the host) with whatever noise helps this head to learn from few demonstrations."""
        return encoded

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def executed(self) -> slice:
        """The C of the H actions that the environment gets."""
        return slice(self.lead, self.lead + self.chunk)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
