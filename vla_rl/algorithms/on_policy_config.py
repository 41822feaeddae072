"""The settings that PPO and GRPO share. The defaults suit `policy=mini`; other policies bring their own."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig, Setup
from vla_rl.algorithms.curriculum import CURRICULA
from vla_rl.algorithms.losses import RATIO_LEVELS
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts.errors import require
from vla_rl.policy.base import require_open
from vla_rl.policy.probe import probe_observation
from vla_rl.sampling.base import Sampler


@dataclass
class OnPolicyConfig(AlgorithmConfig):
    distributes: ClassVar[bool] = True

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
    micro_batch: int | None = None  # chunks per forward pass, whose gradients add up; null: as the memory allows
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
        self.require_not_negative("entropy_weight", "start_kl_weight", "device_cache_gib", "host_cache_gib")
        require(self.dual_clip is None or self.dual_clip > 1, "algo.dual_clip", self.dual_clip, "above 1, or null")
        self.require_choice("ratio", RATIO_LEVELS)
        self.require_choice("curriculum", CURRICULA)
        if self.first_step_clip is not None or self.denoising_discount < 1:
            expected = "denoising_step while algo.first_step_clip or algo.denoising_discount is set, as in algo=dppo"
            require(self.ratio == "denoising_step", "algo.ratio", self.ratio, expected)

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """A limit on a product of coordinates is far from the same limit on their mean."""
        if not issubclass(other, OnPolicyConfig):
            return "iterations", "episodes", "patience", "gamma", "critic_learning_rate", "value_head"
        alike = other.average_coordinates == cls.average_coordinates
        return () if alike else ("ratio", "clip", "clip_high", "first_step_clip", "target_kl")

    def start(self, setup: Setup) -> Algorithm:
        policy = require_open(setup.policy.load(setup.spec, setup.device), "On-policy RL")
        sampler, probe = setup.sampler.build(policy), probe_observation(setup.spec, 1, policy.history)
        return self.build(sampler, setup.seed, Scorer.of(sampler, setup.team, probe))

    @abstractmethod
    def build(self, sampler: Sampler, seed: int, scorer: Scorer | None = None) -> Algorithm:
        """Call it while the policy has its starting weights. Without a `scorer`, it learns alone."""

    def annealed(self, iteration: int) -> float:
        return min(iteration / self.anneal_iterations, 1.0)
