"""Following given advantages with the clipped objective: the half that PPO and GRPO share."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from vla_rl.algorithms import losses
from vla_rl.algorithms.likelihoods import borrowed_weights, checked_gap, copy_weights, rescore, score_chunks
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.optimizer import GuardedAdam, not_finite
from vla_rl.policy import Batch
from vla_rl.rollout.collector import Rollout
from vla_rl.sampling.base import Sampler


@dataclass(frozen=True)
class Targets(Batch):
    index: Tensor  # [N]: which of the rollout's chunks
    advantage: Tensor  # [N]
    weight: Tensor  # [N, R]: zero where a ratio does not count
    log_probs: Tensor  # [N, S, C, D] before the update
    start_log_probs: Tensor  # [N, S, C, D] under the starting policy, if that is used


def minibatches(size: int, epochs: int, per_epoch: int, shuffler: torch.Generator) -> Iterator[Tensor]:
    for _ in range(epochs):
        yield from torch.randperm(size, generator=shuffler).tensor_split(min(per_epoch, size))


class PolicyUpdate:
    """Build it while the policy has its starting weights."""

    def __init__(self, config: OnPolicyConfig, sampler: Sampler) -> None:
        self.config, self.sampler, self.policy = config, sampler, sampler.policy
        self.optimizer = GuardedAdam(sampler.trainable(), config.max_grad_norm)
        self._start = copy_weights(sampler) if config.start_kl_weight else {}

    def check(self, rollout: Rollout, shuffler: torch.Generator) -> dict[str, float]:
        """Compare the learner's likelihoods with the rollout's on one block, and change nothing."""
        block = next(rollout.contexts.blocks(rollout.rows, shuffler))
        return {"likelihood_gap": self._old_log_probs(rollout, block, {})[1]}

    def run(self, rollout: Rollout, advantages: Tensor, annealed: float, shuffler: torch.Generator) -> dict[str, float]:
        """Spend all epochs on one block of contexts, then on the next. Usually there is only one."""
        config, chunks = self.config, rollout.chunks
        rate = config.learning_rate * (1 - annealed * (1 - config.final_learning_rate_scale))
        mask = losses.ratio_mask(chunks.log_probs, chunks.steps, config.ratio)
        weights = losses.episode_weights(mask, rollout.episode) if config.normalise_length else mask.float()
        blocks = rollout.contexts.count_blocks(rollout.rows)
        before = copy_weights(self.sampler) if blocks > 1 else {}
        if blocks > 1:
            # E steps in a row on the same chunks add up their noise E times over, where shuffled ones add it √E times.
            rate /= math.sqrt(config.epochs)

        gaps, steps = [], []
        for block in rollout.contexts.blocks(rollout.rows, shuffler):
            log_probs, gap = self._old_log_probs(rollout, block, before)
            with borrowed_weights(self.sampler, self._start):
                start = rescore(self.sampler, rollout, block, config.micro_batch) if self._start else log_probs
            targets = Targets(block, advantages[block], weights[block], log_probs, start)
            taken = list(self._steps(rollout, targets, max(round(config.minibatches / blocks), 1), rate, shuffler))
            gaps.append(gap)
            steps += taken
            if not taken:  # the policy is beyond `target_kl` even on chunks that it has not learned from
                break

        applied = [step for step in steps if step is not None]
        if steps and not applied:
            raise not_finite("policy")
        return {
            "likelihood_gap": fmean(gaps),
            **{name: fmean(step[name] for step in applied) for name in (applied[0] if applied else ())},
            "policy_steps": len(applied),
            "skipped_steps": len(steps) - len(applied),
            "learning_rate": rate,
            "blocks": blocks,
        }

    def _old_log_probs(self, rollout: Rollout, block: Tensor, weights: Mapping[str, Tensor]) -> tuple[Tensor, float]:
        """The learner's own scores are the old likelihoods, so the first ratio is 1 whatever rounding did."""
        with borrowed_weights(self.sampler, weights):
            log_probs = rescore(self.sampler, rollout, block, self.config.micro_batch)
        return log_probs, checked_gap(
            rollout.chunks.log_probs[block], log_probs, self.policy, self.config.max_likelihood_gap
        )

    def _steps(
        self, rollout: Rollout, targets: Targets, per_epoch: int, rate: float, shuffler: torch.Generator
    ) -> Iterator[dict[str, float] | None]:
        """Take optimiser steps, yielding the statistics of each, or None if it was not finite."""
        config = self.config
        for minibatch in minibatches(len(targets), config.epochs, per_epoch, shuffler):
            totals: dict[str, float] = defaultdict(float)
            total_weight = float(targets.weight[minibatch].sum())
            for index in minibatch.split(config.micro_batch):
                weight = targets.weight[index].to(self.policy.device)
                for name, term in self._terms(rollout, targets[index]).items():
                    share = torch.where(weight > 0, term * weight, 0.0).sum() / total_weight
                    totals[name] += share.item()
                    if name == "policy_loss":
                        share.backward()
            if config.target_kl is not None and totals["kl"] > config.target_kl:
                self.optimizer.discard()
                return
            norm = self.optimizer.step(totals["policy_loss"], rate)
            yield None if norm is None else {**totals, "grad_norm": norm}

    def _terms(self, rollout: Rollout, targets: Targets) -> dict[str, Tensor]:
        """The loss and the statistics, each `[B, R]`."""
        config, scores = self.config, score_chunks(self.sampler, rollout, targets.index)
        targets = targets.to(self.policy.device)
        log_ratio = self._per_ratio(scores.log_probs - targets.log_probs, config.average_coordinates)
        below, above, discounts = (each.to(log_ratio.device) for each in self._schedule(log_ratio.shape[1]))
        advantage = targets.advantage[:, None] * discounts
        loss = losses.clipped_policy_loss(log_ratio, advantage, below, above, config.dual_clip)
        terms = {
            "kl": losses.kl_estimate(log_ratio),
            "clipped": ((log_ratio.expm1() > above) | (log_ratio.expm1() < -below)).float(),
            "entropy": self._per_ratio(scores.entropy, average=True),
        }
        if config.entropy_weight:
            loss = loss - config.entropy_weight * terms["entropy"]
        if self._start:
            start_kl = losses.kl_estimate(targets.start_log_probs - scores.log_probs)
            terms["start_kl"] = self._per_ratio(start_kl, config.average_coordinates)
            loss = loss + config.start_kl_weight * terms["start_kl"]
        return terms | {"policy_loss": loss}

    def _per_ratio(self, values: Tensor, average: bool) -> Tensor:
        sums = losses.sum_per_ratio(values, self.config.ratio)
        return sums * (sums.numel() / values.numel()) if average else sums

    def _schedule(self, ratios: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each of a chunk's ratios: the clip below 1, the clip above, and the factor on its advantage."""
        config = self.config
        below = losses.denoising_clips(ratios, config.first_step_clip or config.clip, config.clip)
        above = below * ((config.clip_high or config.clip) / config.clip)
        return below, above, losses.denoising_discounts(ratios, config.denoising_discount)
