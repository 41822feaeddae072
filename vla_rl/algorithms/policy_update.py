"""Following given advantages with the clipped objective: the half that PPO and GRPO share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vla_rl.algorithms import losses
from vla_rl.algorithms.likelihoods import check_gap
from vla_rl.algorithms.memory import LARGEST_MICRO_BATCH
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.optimizer import GuardedAdam, not_finite
from vla_rl.algorithms.scorer import Scorer
from vla_rl.policy import Batch, upload
from vla_rl.rollout.collector import Rollout

_LARGEST_KL = 1e30  # that is logged: JSON has no infinity


@dataclass(frozen=True)
class Targets(Batch):
    index: Tensor  # [N]: which of the rollout's chunks
    advantage: Tensor  # [N, 1] or [N, R]
    weight: Tensor  # [N, R]: zero where a ratio does not count
    log_probs: Tensor  # [N, S, C, D] before the update
    start_log_probs: Tensor  # [N, S, C, D] under the starting policy, if that is used


class PolicyUpdate:
    """Build it while the policy has its starting weights. Every decision rests on sums over all learners."""

    def __init__(self, config: OnPolicyConfig, scorer: Scorer) -> None:
        self.config, self.scorer, self.ranks, self.policy = config, scorer, scorer.ranks, scorer.sampler.policy
        self.optimizer = GuardedAdam(scorer.weights, config.max_grad_norm)
        self.micro_batch = config.micro_batch or LARGEST_MICRO_BATCH  # until a memory plan has chosen one
        self._start = scorer.copy_weights() if config.start_kl_weight else {}

    def check(self, rollout: Rollout, shuffler: torch.Generator) -> dict[str, float]:
        """Compare the learner's likelihoods with the rollout's on one minibatch's worth, and change nothing."""
        chunks = torch.arange(len(rollout.rows))
        if rollout.contexts.needs_observations:
            chunks = chunks[: -(-len(chunks) // self.config.minibatches)]
        with self.scorer.learning():
            return self._gap(rollout, chunks, self.scorer.rescore(rollout, chunks, self.micro_batch, {}))

    def run(self, rollout: Rollout, advantages: Tensor, annealed: float, shuffler: torch.Generator) -> dict[str, float]:
        """Contexts that are not kept are encoded again in each pass, so memory changes only how long this takes."""
        config, chunks = self.config, rollout.chunks
        rate = config.learning_rate * (1 - annealed * (1 - config.final_learning_rate_scale))
        mask = losses.ratio_mask(chunks.log_probs, chunks.steps, config.ratio)
        weights = losses.episode_weights(mask, rollout.episode) if config.normalise_length else mask.float()
        per_epoch = min(config.minibatches, self.ranks.sum(len(rollout.rows)))
        with self.scorer.learning(), self._moments_at_hand():
            kept = min(self.ranks.all_gather(rollout.contexts.fill(rollout.rows)))
            targets = self._targets(rollout, advantages, weights)
            gap = self._gap(rollout, targets.index, targets.log_probs)
            steps, stopping_kl = self._steps(rollout, targets, per_epoch, rate, shuffler)

        applied = [step for step in steps if step is not None]
        if steps and not applied:
            raise not_finite("policy")
        means = _means(applied)
        if stopping_kl is not None:  # without it, one ruinous step would log the KL of 0 that precedes it
            means |= {"kl": fmean([*(step["kl"] for step in applied), stopping_kl]), "stopping_kl": stopping_kl}
        return {
            **gap,
            **means,
            "policy_steps": len(applied),
            "skipped_steps": len(steps) - len(applied),
            "learning_rate": rate,
            "kept_contexts": kept,
        }

    def _targets(self, rollout: Rollout, advantages: Tensor, weights: Tensor) -> Targets:
        """The learner's own scores are the old likelihoods, so the first ratio is 1 whatever rounding did."""
        config, advantages, index = self.config, advantages[:, None], torch.arange(len(rollout.rows))
        log_probs = self.scorer.rescore(rollout, index, self.micro_batch, {})
        start = self.scorer.rescore(rollout, index, self.micro_batch, self._start) if self._start else log_probs
        if rollout.stale:
            drift = losses.sum_per_ratio(log_probs - rollout.chunks.log_probs[index], config.ratio)  # never averaged
            advantages = advantages * losses.behaviour_weights(drift)
        return Targets(index, advantages, weights, log_probs, start)

    def _gap(self, rollout: Rollout, index: Tensor, log_probs: Tensor) -> dict[str, float]:
        difference = log_probs - rollout.chunks.log_probs[index]
        if rollout.stale:  # the weights have moved on, so the difference is real
            drift = losses.sum_per_ratio(difference, self.config.ratio)
            return {"behaviour_kl": self._mean(losses.kl_estimate(drift))}
        check_gap(gap := self._mean(difference.abs()), self.policy, self.config.max_likelihood_gap)
        return {"likelihood_gap": gap}

    def _mean(self, values: Tensor) -> float:
        return self.ranks.sum(float(values.sum())) / self.ranks.sum(values.numel())

    def _steps(
        self, rollout: Rollout, targets: Targets, per_epoch: int, rate: float, shuffler: torch.Generator
    ) -> tuple[list[dict[str, float] | None], float | None]:
        """Take optimiser steps. Returns each one's statistics (None: not finite), and the KL that ended them early."""
        config, ranks = self.config, self.ranks
        minibatches = list(ranks.minibatches(rollout.episode[targets.index], config.epochs, per_epoch, shuffler))
        rows = rollout.rows[targets.index]
        rollout.contexts.announce(part for each in minibatches for part in rows[each].split(self.micro_batch))
        steps: list[dict[str, float] | None] = []
        for minibatch in minibatches:
            sums: dict[str, Any] = defaultdict(float)  # they stay on the device, so that no pass waits for it
            total_weight = ranks.sum(float(targets.weight[minibatch].sum()))
            for index in self.scorer.passes(minibatch, self.micro_batch):
                weight = upload(targets.weight[index], self.policy.device)
                for name, term in self._terms(rollout, targets[index]).items():
                    share = torch.where(weight > 0, term * weight, 0.0).sum() / total_weight
                    sums[name] += share.detach().double()
                    if name == "policy_loss":
                        self.scorer.backward(share)
            own = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
            shares = ranks.all_gather(own)
            totals = {name: sum(each[name] for each in shares) for name in own}
            if config.target_kl is not None and totals["kl"] > config.target_kl:
                self.optimizer.discard()
                return steps, min(totals["kl"], _LARGEST_KL)
            norm = self.optimizer.step(totals["policy_loss"], rate, self.scorer.whole_norm)
            steps.append(None if norm is None else {**totals, "grad_norm": norm})
        return steps, None

    @contextmanager
    def _moments_at_hand(self) -> Iterator[None]:
        self.optimizer.move(self.policy.device)
        yield
        self.offload()

    def offload(self) -> None:
        if self.ranks.offload:
            self.optimizer.move(torch.device("cpu"))
            torch.cuda.empty_cache()  # simulators in other processes cannot use what PyTorch keeps

    def _terms(self, rollout: Rollout, targets: Targets) -> dict[str, Tensor]:
        """The loss and the statistics, each `[B, R]`."""
        config, scores = self.config, self.scorer.score(rollout, targets.index)
        targets = targets.to(self.policy.device)
        log_ratio = self._per_ratio(scores.log_probs - targets.log_probs, config.average_coordinates)
        below, above, discounts = (upload(each, log_ratio.device) for each in self._schedule(log_ratio.shape[1]))
        advantage = targets.advantage * discounts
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
        return sums * (sums.shape[1] / values.shape[1:].numel()) if average else sums

    def _schedule(self, ratios: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each of a chunk's ratios: the clip below 1, the clip above, and the factor on its advantage."""
        config = self.config
        below = losses.denoising_clips(ratios, config.first_step_clip or config.clip, config.clip)
        above = below * ((config.clip_high or config.clip) / config.clip)
        return below, above, losses.denoising_discounts(ratios, config.denoising_discount)


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: fmean(row[name] for row in rows) for name in (rows[0] if rows else ())}
