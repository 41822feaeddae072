"""The settings that PPO and GRPO share. The defaults suit `policy=mini`; other policies bring their own."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig, Setup
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts import bounded, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB
from vla_rl.policy import probe_observation, require_open
from vla_rl.sampling.base import Sampler


@dataclass
class OnPolicyConfig(AlgorithmConfig):
    distributes: ClassVar[bool] = True

    ratio: Literal["chunk", "action", "token", "denoising_step"] = "denoising_step"  # what one ratio covers
    average_coordinates: bool = False  # a ratio is their geometric mean, not their product; it needs a smaller clip
    clip: float = bounded(0.3, gt=0)
    clip_high: float | None = bounded(None, gt=0)  # the clip above 1; null: `clip`
    dual_clip: float | None = bounded(3.0, gt=1)
    first_step_clip: float | None = bounded(None, gt=0)  # of the noisiest step; it widens to `clip`
    denoising_discount: float = bounded(1.0, ge=0, le=1)
    normalise_length: bool = False  # every episode weighs the same, not every chunk
    entropy_weight: float = bounded(0.0, ge=0)
    target_kl: float | None = bounded(0.2, gt=0)  # per ratio; a minibatch beyond it ends the policy update
    start_kl_weight: float = bounded(0.0, ge=0)  # of the KL divergence from the starting policy
    max_likelihood_gap: float | None = bounded(None, gt=0)  # nats per coordinate; null: by the policy's precision

    epochs: int = bounded(3, ge=1, le=1000)
    minibatches: int = bounded(4, ge=1, le=MAX_BATCH)  # optimiser steps per epoch
    micro_batch: int | None = bounded(None, ge=1, le=MAX_BATCH)  # chunks per pass; null: as the memory allows
    learning_rate: float = bounded(2.5e-4, gt=0)
    anneal_iterations: int = bounded(180, ge=1)  # apart from `iterations`, so that a run can be extended
    final_learning_rate_scale: float = bounded(0.3, ge=0, le=1)
    max_grad_norm: float = bounded(1.0, gt=0)

    device_cache_gib: float | None = bounded(None, ge=0, le=MAX_GIB)  # for contexts; null: a share of what is left
    host_cache_gib: float | None = bounded(None, ge=0, le=MAX_GIB)
    # How success rates weight the tasks; null: they take turns.
    curriculum: Literal["exponential", "failure", "frontier"] | None = None
    curriculum_temperature: float = bounded(1.0, gt=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_step_clip is not None or self.denoising_discount < 1:
            expected = "denoising_step while algo.first_step_clip or algo.denoising_discount is set, as in algo=dppo"
            require(self.ratio == "denoising_step", "algo.ratio", self.ratio, expected)

    def unused_keys(self) -> dict[str, str]:
        return {} if self.curriculum else {"curriculum_temperature": "algo.curriculum is null"}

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
        return self.build(sampler, setup.seed, Scorer.of(sampler, setup.ranks, probe))

    @abstractmethod
    def build(self, sampler: Sampler, seed: int, scorer: Scorer | None = None) -> Algorithm:
        """Call it while the policy has its starting weights. Without a `scorer`, it learns alone."""

    def annealed(self, iteration: int) -> float:
        return min(iteration / self.anneal_iterations, 1.0)
