"""The settings that PPO and GRPO share. The defaults suit `policy=mini`; other policies bring their own."""

from collections.abc import Collection
from dataclasses import dataclass

from vla_rl.algorithms.base import AlgorithmConfig
from vla_rl.algorithms.curriculum import CURRICULA
from vla_rl.algorithms.losses import RATIO_LEVELS
from vla_rl.contracts.errors import require, unknown


@dataclass
class OnPolicyConfig(AlgorithmConfig):
    ratio: str = "denoising_step"  # one per "chunk", "action", "token" or "denoising_step"
    average_coordinates: bool = False  # a ratio is their geometric mean, not their product; it needs a smaller clip
    clip: float = 0.3
    clip_high: float | None = None  # the clip above 1; null: `clip`
    dual_clip: float | None = 3.0
    first_step_clip: float | None = None  # of the noisiest denoising step, from which it widens to `clip`
    denoising_discount: float = 1.0
    normalise_length: bool = False  # every episode weighs the same, not every chunk
    entropy_weight: float = 0.0
    target_kl: float | None = 0.2  # per ratio; a minibatch beyond it ends the iteration's policy update
    start_kl_weight: float = 0.0  # of the KL divergence from the starting policy
    max_likelihood_gap: float | None = None  # nats per coordinate; null: by the policy's precision

    epochs: int = 3
    minibatches: int = 4  # optimiser steps per epoch
    micro_batch: int = 1024  # chunks per forward pass; gradients accumulate
    learning_rate: float = 2.5e-4
    anneal_iterations: int = 180  # apart from `iterations`, so that a run can be extended
    final_learning_rate_scale: float = 0.3
    max_grad_norm: float = 1.0

    device_cache_gib: float | None = None  # for frozen contexts; null: a share of what the estimate leaves
    host_cache_gib: float | None = None
    curriculum: str | None = None  # how success rates weight the tasks; null: they take turns
    curriculum_temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(
            "clip", "clip_high", "first_step_clip", "target_kl", "max_likelihood_gap", "epochs", "minibatches"
        )
        self.require_positive("micro_batch", "learning_rate", "anneal_iterations", "max_grad_norm")
        self.require_positive("curriculum_temperature")
        self.require_fraction("final_learning_rate_scale", "denoising_discount")
        for key in ("entropy_weight", "start_kl_weight", "device_cache_gib", "host_cache_gib"):
            require((getattr(self, key) or 0) >= 0, f"algo.{key}", getattr(self, key), "0 or more")
        require(self.dual_clip is None or self.dual_clip > 1, "algo.dual_clip", self.dual_clip, "above 1, or null")
        self.require_choice("ratio", RATIO_LEVELS)
        self.require_choice("curriculum", CURRICULA)
        if self.first_step_clip is not None or self.denoising_discount < 1:
            expected = "denoising_step while algo.first_step_clip or algo.denoising_discount is set, as in algo=dppo"
            require(self.ratio == "denoising_step", "algo.ratio", self.ratio, expected)

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """A limit on a product of coordinates is far from the same limit on their mean."""
        alike = getattr(other, "average_coordinates", False) == cls.average_coordinates
        return () if alike else ("ratio", "clip", "clip_high", "first_step_clip", "target_kl")

    def require_fraction(self, *keys: str) -> None:
        for key in keys:
            require(0 <= getattr(self, key) <= 1, f"algo.{key}", getattr(self, key), "from 0 to 1")

    def require_choice(self, key: str, choices: Collection[str]) -> None:
        if getattr(self, key) not in (None, *choices):
            raise unknown(f"algo.{key}", getattr(self, key), choices)

    def annealed(self, iteration: int) -> float:
        return min(iteration / self.anneal_iterations, 1.0)
