"""The sampler of token policies, which draws each action token from a softmax at a temperature."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import bounded
from vla_rl.policy import Batch, Policy, TokenPolicy
from vla_rl.sampling.base import Rngs, Sample, Sampler, SamplerConfig, Scores, require_head


@dataclass
class TokensConfig(SamplerConfig):
    exploring_keys = ("temperature",)

    temperature: float = bounded(1.0, gt=0)  # while exploring, and so in every likelihood
    eval_temperature: float = bounded(0.0, ge=0)  # 0: the likeliest token

    def build(self, policy: Policy) -> "TokenSampler":
        return TokenSampler(self, require_head(policy, TokenPolicy, "tokens"))


@dataclass(frozen=True)
class TokenTrace(Batch):
    tokens: Tensor  # [B, H, W]


class TokenSampler(Sampler):
    policy: TokenPolicy

    def __init__(self, config: TokensConfig, policy: TokenPolicy) -> None:
        self.config, self.policy = config, policy

    @torch.no_grad()
    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        return self.policy.from_tokens(self._generate(context, rngs, self.config.eval_temperature)[0])

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        tokens, logits = self._generate(context, rngs, self.config.temperature)
        return Sample(self.policy.from_tokens(tokens), TokenTrace(tokens), self._scores(tokens, logits).log_probs)

    def score(self, context: Batch, trace: TokenTrace) -> Scores:
        return self._scores(trace.tokens, self.policy(context, trace.tokens))

    def _generate(self, context: Batch, rngs: Rngs, temperature: float) -> tuple[Tensor, Tensor]:
        """Return tokens and their logits. argmax(logits + T·Gumbel) is a sample of softmax(logits / T)."""
        shape = (self.policy.horizon, self.policy.width, self.policy.bins)
        if not temperature:
            return self.policy.generate(context, torch.zeros(len(rngs), *shape, device=self.policy.device))
        draws = np.stack([rng.standard_exponential(shape, dtype=np.float32) for rng in rngs])
        gumbel = -torch.from_numpy(draws).to(self.policy.device).clamp(min=1e-12).log()
        return self.policy.generate(context, temperature * gumbel)

    def _scores(self, tokens: Tensor, logits: Tensor) -> Scores:
        counted = self.counted(logits.movedim(3, 1)).movedim(1, 3)
        log_probs = (counted.float() / self.config.temperature).log_softmax(dim=3)
        chosen = log_probs.gather(3, self.counted(tokens)[..., None])[..., 0]
        return Scores(chosen[:, None], -(log_probs.exp() * log_probs).sum(dim=3)[:, None])
