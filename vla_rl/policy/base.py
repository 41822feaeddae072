"""The policy contract. A policy holds no RL code."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.contracts import Conventions, Observation
from vla_rl.policy.batch import Batch


class Policy(nn.Module, ABC):
    """A frozen encoder and one trainable head, with the conversions on both sides of them.

    Exactly the head's parameters require gradients, and they are float32. The module stays in eval
    mode: dropout would make the learner score another distribution than the one that acted.
    """

    label: str  # for people: what this is and where it came from
    conventions: Conventions
    horizon: int  # H: actions predicted per observation
    width: int  # W: the head's action width; the first `conventions.action.size` coordinates are real
    chunk: int  # C <= H: actions executed per observation
    feature_size: int
    caveats: tuple[str, ...] = ()  # sentences that a run prints and its report shows
    reduced_precision: bool = False  # whether 16-bit arithmetic lies between observation and head output

    @abstractmethod
    def encode(self, observation: Observation) -> Batch:
        """All the frozen work, done once per observation. Every context of a policy has the same shapes."""

    @abstractmethod
    def features(self, context: Any) -> Tensor:
        """float32 `[B, feature_size]` of about unit scale, for a critic. Depends on no trainable weight."""

    @abstractmethod
    def to_env(self, actions: Tensor, context: Any) -> Tensor:
        """The head's actions `[B, H, W]` as the environment's `[B, H, D]`."""

    @abstractmethod
    def from_env(self, actions: Tensor, context: Any) -> Tensor:
        """The inverse of `to_env`, for learning from demonstrations."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Fill the empty `folder` so that it is a valid `policy.path`."""

    def fit_statistics(self, actions: Tensor) -> None:
        """Set the action normalisation from demonstrated actions `[N, D]`, if the policy has none yet."""

    def augment(self, context: Any, generator: torch.Generator) -> Batch:
        """`context` (on the host) with whatever noise helps this head to learn from few demonstrations."""
        return context

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


class FlowPolicy(Policy):
    """A head that predicts the velocity ε − action at x_t = t·ε + (1 − t)·action: t = 1 is noise."""

    denoising_steps: int

    @abstractmethod
    def forward(self, context: Any, x: Tensor, time: Tensor) -> Tensor:
        """The float32 velocity `[B, H, W]` at `x` `[B, H, W]` and `time` `[B]`. Leaves `context` as it is."""
