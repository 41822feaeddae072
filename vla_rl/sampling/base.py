"""The sampler contract: all that an algorithm knows about a policy's randomness."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from vla_rl.policy import Batch, Policy


@dataclass(frozen=True)
class Sample:
    actions: Tensor  # [B, H, W], in the head's units
    trace: Batch  # what `Sampler.score` needs
    log_probs: Tensor  # [B, S, C, D]: per stochastic step, executed action and real coordinate


class Sampler(ABC):
    """Row b takes its noise from `rngs[b]` alone, so that it does not depend on the rest of the batch."""

    policy: Policy

    @abstractmethod
    def act(self, context: Batch, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Actions `[B, H, W]` as the policy is evaluated and deployed."""

    @abstractmethod
    def explore(self, context: Batch, rngs: Sequence[np.random.Generator], annealed: float) -> Sample:
        """Actions with a likelihood. `annealed` runs from 0 to 1 over training."""

    @abstractmethod
    def score(self, context: Batch, trace: Any) -> Tensor:
        """The float32 log-likelihoods `[B, S, C, D]` of `trace` under the present weights."""


class SamplerConfig(ABC):
    """The `sampler.*` settings, as a dataclass named by `sampler._target_`."""

    @abstractmethod
    def build(self, policy: Policy) -> Sampler:
        """Refuses a policy whose head this sampler cannot drive."""
