"""Gaussian noise for all samplers, and the sampler that adds it to a deterministic (regression) head."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import bounded
from vla_rl.policy import Batch, Policy, RegressionPolicy, upload
from vla_rl.sampling.base import Rngs, Sample, Sampler, SamplerConfig, Scores, require_head

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass
class NoiseConfig(SamplerConfig):
    """The settings of a sampler whose exploration has one noise level, which may be annealed."""

    exploring_keys: ClassVar[tuple[str, ...]] = "noise", "final_noise"

    noise: float = bounded(0.1, gt=0)
    final_noise: float | None = bounded(None, gt=0)  # reached at `algo.anneal_iterations`; null: no annealing

    def level(self, progress: float) -> float:
        return self.noise + progress * ((self.final_noise or self.noise) - self.noise)

    def levels(self, progress: float, count: int, device: torch.device) -> Tensor:
        """Return the level at `progress` as `[count]`. Traces keep it, so annealing changes no past likelihood."""
        return torch.full((count,), self.level(progress), device=device)


def draw_normal(policy: Policy, rngs: Rngs, count: int) -> Tensor:
    """Draw standard normal noise `[B, count, H, W]` onto the policy's device."""
    shape = (count, policy.horizon, policy.width)
    draws = np.stack([rng.standard_normal(shape, dtype=np.float32) for rng in rngs])
    return upload(torch.from_numpy(draws), policy.device)


def normal_scores(value: Tensor, mean: Tensor, std: Tensor) -> Scores:
    """Return the log-density of `value` under N(`mean`, `std`²), and that distribution's entropy, per element."""
    log_std = std.log()
    log_probs = -0.5 * ((value - mean) / std) ** 2 - log_std - _HALF_LOG_TWO_PI
    return Scores(log_probs, (log_std + (0.5 + _HALF_LOG_TWO_PI)).expand_as(log_probs))


@dataclass
class GaussianConfig(NoiseConfig):
    """`sampler=gaussian`. `noise` is the standard deviation, in the head's units."""

    def build(self, policy: Policy) -> "GaussianSampler":
        return GaussianSampler(self, require_head(policy, RegressionPolicy, "gaussian"))


@dataclass(frozen=True)
class GaussianTrace(Batch):
    actions: Tensor  # [B, C, D]
    std: Tensor  # [B]


class GaussianSampler(Sampler):
    """Explores with a Gaussian around the head's output, and deploys the output itself."""

    policy: RegressionPolicy

    def __init__(self, config: GaussianConfig, policy: RegressionPolicy) -> None:
        self.config, self.policy = config, policy

    @torch.no_grad()
    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        return self.policy(context).float()

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        mean = self.policy(context).float()
        std = self.config.levels(progress, len(rngs), mean.device)
        actions = mean + std[:, None, None] * draw_normal(self.policy, rngs, 1)[:, 0]
        trace = GaussianTrace(self.counted(actions), std)
        return Sample(actions, trace, self._scores(trace, mean).log_probs)

    def score(self, context: Batch, trace: GaussianTrace) -> Scores:
        return self._scores(trace, self.policy(context).float())

    def _scores(self, trace: GaussianTrace, mean: Tensor) -> Scores:
        return normal_scores(trace.actions[:, None], self.counted(mean)[:, None], trace.std[:, None, None, None])
