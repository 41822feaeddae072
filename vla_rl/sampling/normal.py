"""Gaussian noise: drawing it, scoring it, and setting its level."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts.ranges import bounded
from vla_rl.policy import Policy
from vla_rl.policy.frames import upload
from vla_rl.sampling.base import Rngs, SamplerConfig, Scores

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass
class NoiseConfig(SamplerConfig):
    """Of a sampler whose exploration has one level."""

    exploring_keys: ClassVar[tuple[str, ...]] = "noise", "final_noise"

    noise: float = bounded(0.1, gt=0)
    final_noise: float | None = bounded(None, gt=0)  # reached at `algo.anneal_iterations`; null: no annealing

    def levels(self, annealed: float, count: int, device: torch.device) -> Tensor:
        """`[count]`. A trace keeps them, so that annealing cannot change a likelihood afterwards."""
        final = self.final_noise or self.noise
        return torch.full((count,), self.noise + annealed * (final - self.noise), device=device)


def draw_normal(policy: Policy, rngs: Rngs, count: int) -> Tensor:
    """Standard normal `[B, count, H, W]` on the policy's device."""
    shape = (count, policy.horizon, policy.width)
    draws = np.stack([rng.standard_normal(shape, dtype=np.float32) for rng in rngs])
    return upload(torch.from_numpy(draws), policy.device)


def normal_scores(value: Tensor, mean: Tensor, std: Tensor) -> Scores:
    log_std = std.log()
    log_probs = -0.5 * ((value - mean) / std) ** 2 - log_std - _HALF_LOG_TWO_PI
    return Scores(log_probs, (log_std + (0.5 + _HALF_LOG_TWO_PI)).expand_as(log_probs))
