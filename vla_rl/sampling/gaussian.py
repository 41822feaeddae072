"""A Gaussian around the actions of a head that has no randomness of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.policy import Batch, Policy, RegressionPolicy
from vla_rl.sampling.base import Rngs, Sample, Sampler, Scores, require_head
from vla_rl.sampling.normal import NoiseConfig, draw_normal, normal_scores


@dataclass
class GaussianConfig(NoiseConfig):
    """`noise` is the standard deviation, in the head's units."""

    def build(self, policy: Policy) -> "Gaussian":
        return Gaussian(self, require_head(policy, RegressionPolicy, "gaussian"))


@dataclass(frozen=True)
class GaussianTrace(Batch):
    actions: Tensor  # [B, C, D]
    std: Tensor  # [B]


class Gaussian(Sampler):
    policy: RegressionPolicy

    def __init__(self, config: GaussianConfig, policy: RegressionPolicy) -> None:
        self.config, self.policy = config, policy

    @torch.no_grad()
    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        return self.policy(context).float()

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, annealed: float) -> Sample:
        mean = self.policy(context).float()
        std = self.config.levels(annealed, len(rngs), mean.device)
        actions = mean + std[:, None, None] * draw_normal(self.policy, rngs, 1)[:, 0]
        trace = GaussianTrace(self.counted(actions), std)
        return Sample(actions, trace, self._scores(trace, mean).log_probs)

    def score(self, context: Batch, trace: GaussianTrace) -> Scores:
        return self._scores(trace, self.policy(context).float())

    def _scores(self, trace: GaussianTrace, mean: Tensor) -> Scores:
        return normal_scores(trace.actions[:, None], self.counted(mean)[:, None], trace.std[:, None, None, None])
