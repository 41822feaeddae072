"""The settings of `algo=ppo`. The defaults suit `policy=mini`; other policies bring their own."""

from dataclasses import dataclass

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig
from vla_rl.algorithms.losses import RATIO_LEVELS
from vla_rl.contracts.errors import require, unknown
from vla_rl.sampling.base import Sampler

_TIMEOUTS = ("terminal", "bootstrap")


@dataclass
class PPOConfig(AlgorithmConfig):
    gamma: float = 0.98  # per chunk
    gae_lambda: float = 0.7
    timeout: str = "terminal"  # the critic sees the time left; or "bootstrap": it does not

    ratio: str = "denoising_step"  # one per "chunk", "action" or "denoising_step"
    clip: float = 0.3
    dual_clip: float | None = 3.0
    target_kl: float | None = 0.2  # per ratio; a minibatch beyond it ends the iteration's policy update
    start_kl_weight: float = 0.0  # of the KL divergence from the starting policy
    max_gap: float | None = None  # nats per coordinate; null: by the policy's precision

    epochs: int = 3
    minibatches: int = 4  # optimiser steps per epoch
    micro_batch: int = 1024  # chunks per forward pass; changes memory, not the result
    learning_rate: float = 2.5e-4
    anneal_iterations: int = 180  # apart from `iterations`, so that a run can be extended
    final_learning_rate_scale: float = 0.3
    max_grad_norm: float = 1.0

    critic_warmup: int = 3  # iterations that train the critic alone
    critic_epochs: int = 10
    critic_learning_rate: float = 2e-3
    value_clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("clip", "target_kl", "max_gap", "epochs", "minibatches", "micro_batch")
        self.require_positive("learning_rate", "anneal_iterations", "max_grad_norm")
        self.require_positive("critic_epochs", "critic_learning_rate", "value_clip")
        for key in ("gamma", "gae_lambda", "final_learning_rate_scale"):
            require(0 <= getattr(self, key) <= 1, f"algo.{key}", getattr(self, key), "from 0 to 1")
        for key in ("start_kl_weight", "critic_warmup"):
            require(getattr(self, key) >= 0, f"algo.{key}", getattr(self, key), "0 or more")
        require(self.dual_clip is None or self.dual_clip > 1, "algo.dual_clip", self.dual_clip, "above 1, or null")
        for key, choices in (("ratio", RATIO_LEVELS), ("timeout", _TIMEOUTS)):
            if getattr(self, key) not in choices:
                raise unknown(f"algo.{key}", getattr(self, key), choices)

    def build(self, sampler: Sampler, seed: int) -> Algorithm:
        from vla_rl.algorithms.ppo import PPO

        return PPO(self, sampler, seed)
