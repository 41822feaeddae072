"""On-policy learning: play a rollout with the present weights, then take minibatch steps on its likelihoods.

`OnPolicy` does that for any loss. `PolicyGradient` adds the clipped objective that PPO and GRPO share.
Shapes: N chunks in a rollout, B in a micro-batch, S stochastic steps, C actions of D coordinates, R ratios in a chunk.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.algorithms import losses
from vla_rl.algorithms.base import Algorithm, AlgorithmConfig, Collected, Setup, StateDict
from vla_rl.algorithms.curriculum import Curriculum
from vla_rl.algorithms.memory import LARGEST_MICRO_BATCH, Machine, measure_footprint, plan_memory
from vla_rl.algorithms.optimizer import PolicyOptimizer, not_finite
from vla_rl.contracts import Env, EnvSpec, Episode, RunError, bounded, derive_seed, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB, require_spelling
from vla_rl.policy import Batch, Model, Policy, probe_observation, require_open, upload
from vla_rl.rollout.collector import Collector, Rollout, RolloutRequest, chunks_per_episode
from vla_rl.rollout.contexts import Capacity, ContextCache
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.sampling.base import Sampler, Scores
from vla_rl.sampling.deployment import SampledPolicy

Loss = Callable[[Scores, Tensor, Any], tuple[Tensor, Mapping[str, Tensor]]]
"""Takes a micro-batch's scores, its old log-likelihoods and its targets. See `OnPolicy.optimize`."""

_UPDATE_METRICS = {
    *("policy_loss", "grad_norm", "learning_rate", "policy_steps", "skipped_steps", "stopping_kl", "kept_contexts"),
}
_CRITIC_METRICS = {"value_loss", "explained_variance"}
_LARGEST_KL = 1e30  # that is logged: JSON has no infinity
# Mean nats per coordinate. A coordinate whose mean moves by e standard deviations changes by about 0.8·e.
# float32 rounding gives e near 1e-5; bf16's 8 bits, against the last step's small noise, up to about 0.1.
# On a GPU, float32 products are rounded to TF32, which has three bits more.
_FLOAT32_GAP, _TF32_GAP, _BF16_GAP = 0.01, 0.025, 0.2


@dataclass
class OnPolicyConfig(AlgorithmConfig):
    """The settings of every `OnPolicy` algorithm. The defaults suit `policy=mini`; other policies bring their own."""

    runs_on_ranks: ClassVar[bool] = True
    uses_collector: ClassVar[bool] = True
    runs_on_robots: ClassVar[bool] = False
    learning_rate_key: ClassVar[str | None] = "learning_rate"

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

    def start(self, setup: Setup) -> Algorithm:
        return self.start_from(setup.policy.load(setup.spec, setup.device), setup)

    def start_from(self, model: Model, setup: Setup) -> Algorithm:
        return self.build(setup.sampler.build(require_open(model, "On-policy RL")), setup)

    @abstractmethod
    def build(self, sampler: Sampler, setup: Setup) -> "OnPolicy":
        """Return the algorithm that trains `sampler.policy`, which still has its starting weights."""

    def progress(self, iteration: int) -> float:
        """Return how far the learning rate and the exploration noise have annealed, from 0 to 1."""
        return min(iteration / self.anneal_iterations, 1.0)

    def keeps_start_weights(self) -> bool:
        """Return whether the memory plan must leave room for a copy of the starting weights."""
        return False

    def shifts_tasks(self) -> bool:
        return self.curriculum is not None

    def changed_policy(self, metrics: Mapping[str, float]) -> bool:
        return "policy_loss" in metrics

    def unused_keys(self) -> dict[str, str]:
        return {} if self.curriculum else {"curriculum_temperature": "algo.curriculum is null"}

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        if issubclass(other, OnPolicyConfig):
            return ()
        schedule = "iterations", "episodes", "max_actions", "patience"
        return *schedule, "gamma", "critic_learning_rate", "value_head", "clip", "final_learning_rate_scale"


class _Scoring(nn.Module):
    """All that is trained, behind the one `forward` that DDP and FSDP need."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler = sampler
        self.parts = nn.ModuleDict({name: each for name, each in vars(sampler).items() if isinstance(each, nn.Module)})

    def forward(self, encoded: Batch, trace: Batch) -> tuple[Tensor, Tensor]:
        scores = self.sampler.score(self.sampler.policy.condition(encoded), trace)
        return scores.log_probs, scores.entropy


class OnPolicy(Algorithm):
    """Collects a `Rollout`, fits it to the memory, shares it among the ranks, and saves the optimiser.

    A subclass writes `update(rollout, iteration)`, which works out targets and passes a loss to `optimize`. If it keeps
    anything between iterations, it extends `state_dict` and `load_state_dict`.
    """

    policy: Policy
    sharded_part: ClassVar[str | None] = "policy_optimizer"
    needs_final_features = False  # whether `update` reads `Chunks.final_features`, which cost a pass of the encoder

    def __init__(self, config: OnPolicyConfig, sampler: Sampler, setup: Setup) -> None:
        self.config, self.sampler, self.setup = config, sampler, setup
        self.policy, self.agent, self.ranks = sampler.policy, SampledPolicy(sampler), setup.ranks
        self.optimizer = PolicyOptimizer(
            _Scoring(sampler), sampler.trainable(), setup.ranks, self._example_inputs, config.max_grad_norm
        )
        self.curriculum = Curriculum(config.curriculum, config.curriculum_temperature, setup.seed)
        self.micro_batch = config.micro_batch or LARGEST_MICRO_BATCH  # until `prepare` has chosen one
        self.capacity: Capacity | None = None
        self._chosen: dict[str, int] = {}
        self._collector: Collector | None = None

    def prepare(self, env: Env) -> tuple[str, ...]:
        footprint = measure_footprint(self.sampler, probe_observation(env.spec, 1, self.policy.history))
        chunks, machine = chunks_per_episode(env.spec, self.policy), Machine.of(self.policy.device).beside(env)
        plan = plan_memory(footprint, self.config, chunks, math.ceil(env.slots / env.slot_groups), machine, self.ranks)
        self.capacity, self._chosen = plan.capacity, plan.sizes()
        self.micro_batch, self.sampler.acting_batch = plan.micro_batch, plan.acting_batch
        return (str(plan),)

    def chosen_sizes(self) -> dict[str, int]:
        return self._chosen

    def plan(self, spec: EnvSpec, iteration: int) -> list[Episode]:
        """Return the `algo.episodes` episodes that `iteration` plays, on all ranks together."""
        episodes = self.config.episodes
        return self.curriculum.plan(spec, range(iteration * episodes, (iteration + 1) * episodes))

    def collect(self, env: Env, iteration: int, on_finish: OnFinish) -> Collected:
        collector, outcomes = self.play(env, iteration, on_finish)
        self.curriculum.observe(outcomes)
        return Collected(outcomes, collector.rollout(), collector.inference_s)

    def play(self, env: Env, iteration: int, on_finish: OnFinish) -> tuple[Collector, list[Outcome]]:
        """Play the iteration's `plan`. Returns the collector that holds its chunks, and all ranks' outcomes."""
        if self._collector is None:  # made once, since allocating contexts anew would fragment a GPU's memory
            rows = math.ceil(self.config.episodes / self.ranks.size) * chunks_per_episode(env.spec, self.policy)
            contexts = ContextCache(self.policy, rows, self.capacity)
            self._collector = self.setup.collector(self.sampler, contexts, self.ranks)

        def request(number: int) -> RolloutRequest:
            plan, progress = self.plan(env.spec, number), self.config.progress(number)
            return RolloutRequest(plan, self.setup.seed, progress, self.needs_final_features)

        upcoming = map(request, range(iteration + 1, self.config.iterations))
        return self._collector, self._collector.play(env, request(iteration), on_finish, upcoming)

    def optimize(
        self,
        rollout: Rollout,
        iteration: int,
        loss: Loss,
        targets: Tensor | Batch,
        weights: Tensor | None = None,
        shuffler: torch.Generator | None = None,
        max_kl: float | None = None,
    ) -> dict[str, float]:
        """Minimise the mean of `loss` over the chunks of all ranks, in `algo.epochs` of `algo.minibatches` steps.

        Args:
            loss: `loss(scores, old_log_probs, targets)` gets one micro-batch on the policy's device: the `Scores` under
                the present weights, the log-likelihoods `[B, S, C, D]` before this update, and its rows of `targets`.
                It returns the loss `[B]`, and metrics of the same shape by name. B may be 0.
            targets: anything with a row for each of this rank's N chunks.
            weights: `[N, ...]`, for a weighted mean. The loss and the metrics then have the shape of their rows.
            shuffler: draws the minibatches; by default `shuffler(iteration)`.
            max_kl: a minibatch whose metric `kl` is above it ends the update.

        Returns:
            The means of the loss, as `policy_loss`, and of its metrics, and the optimiser's own statistics.
        """
        config, ranks, device = self.config, self.ranks, self.policy.device
        rate = config.learning_rate * (1 - config.progress(iteration) * (1 - config.final_learning_rate_scale))
        weighting = torch.ones(len(rollout.rows)) if weights is None else weights
        per_epoch = min(config.minibatches, ranks.sum(len(rollout.rows)))
        shuffler = shuffler or self.shuffler(iteration)

        def terms(total_weight: float, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            own, weight = targets[rows], upload(weighting[rows], device)
            own = own.to(device) if isinstance(own, Batch) else upload(own, device)
            value, metrics = _as_pair(loss(self.score(rollout, rows), upload(old_log_probs[rows], device), own))

            def share(name: str, term: Tensor) -> Tensor:
                _require_shape(name, term, weight.shape)
                return torch.where(weight > 0, term * weight, 0.0).sum() / total_weight

            return share("The loss", value), {name: share(f"The metric {name}", each) for name, each in metrics.items()}

        applied: list[dict[str, float]] = []
        skipped, stopping_kl = 0, None
        with self.optimizer.updating():
            # Contexts that are not kept are encoded again in each pass, so memory changes only how long this takes.
            kept = min(ranks.all_gather(rollout.contexts.fill(rollout.rows)))
            # The learner's own scores are the old likelihoods, so the first ratio is 1 whatever rounding did.
            old_log_probs = self.rescore(rollout, torch.arange(len(rollout.rows)))
            agreement = self.compare_likelihoods(rollout, old_log_probs)
            minibatches = list(ranks.minibatches(rollout.episode, config.epochs, per_epoch, shuffler))
            rollout.contexts.announce(
                part for each in minibatches for part in rollout.rows[each].split(self.micro_batch)
            )
            for minibatch in minibatches:
                total_weight = ranks.sum(float(weighting[minibatch].sum()))
                value, metrics = self.optimizer.accumulate(minibatch, self.micro_batch, partial(terms, total_weight))
                if taken := metrics.keys() & _UPDATE_METRICS:
                    raise RunError(f"The loss returned the metric {min(taken)}, which is logged already. Rename it.")
                if max_kl is not None and metrics["kl"] > max_kl:
                    self.optimizer.zero_grad()
                    stopping_kl = min(metrics["kl"], _LARGEST_KL)
                    break
                if (norm := self.optimizer.step(value, rate)) is None:
                    skipped += 1
                else:
                    applied.append({**metrics, "policy_loss": value, "grad_norm": norm})
        if skipped and not applied:
            raise not_finite("policy")
        means = {name: fmean(step[name] for step in applied) for name in (applied[0] if applied else ())}
        if stopping_kl is not None:  # without it, one ruinous step would log the KL of 0 that precedes it
            means |= {"kl": fmean([*(step["kl"] for step in applied), stopping_kl]), "stopping_kl": stopping_kl}
        counts = {"policy_steps": len(applied), "skipped_steps": skipped}
        return agreement | means | counts | {"learning_rate": rate, "kept_contexts": kept}

    def score(self, rollout: Rollout, rows: Tensor) -> Scores:
        """Return the likelihoods of the rollout's chunks `rows` under the present weights, with gradients."""

        def inputs(rows: Tensor) -> tuple[Batch, Batch]:
            trace = rollout.chunks.trace[rows].to(self.policy.device)
            return rollout.contexts.get(rollout.rows[rows]), trace

        return Scores(*self.optimizer.forward(rows, inputs))

    @torch.no_grad()
    def rescore(self, rollout: Rollout, rows: Tensor) -> Tensor:
        """Return the log-likelihoods `[len(rows), S, C, D]` of those chunks on the host, without gradients."""
        rollout.contexts.announce(rollout.rows[rows].split(self.micro_batch))
        parts = self.optimizer.parallel.micro_batches(rows, self.micro_batch)
        return torch.cat([self.score(rollout, part).log_probs for part in parts]).cpu()

    def check_likelihoods(self, rollout: Rollout) -> dict[str, float]:
        """Compare the learner's likelihoods with the rollout's, in an iteration that does not update the policy."""
        rows = torch.arange(len(rollout.rows))
        if rollout.contexts.needs_observations:  # encoding again is slow, so one minibatch's worth must do
            rows = rows[: math.ceil(len(rows) / self.config.minibatches)]
        with self.optimizer.parallel.scoring():
            return self.compare_likelihoods(rollout, self.rescore(rollout, rows))

    def compare_likelihoods(self, rollout: Rollout, log_probs: Tensor) -> dict[str, float]:
        """Stop the run unless `log_probs` of the first chunks are those that acting gave. Returns metrics."""
        gap = self.ranks.mean((log_probs - rollout.chunks.log_probs[: len(log_probs)]).abs())
        _check_gap(gap, self.policy, self.config.max_likelihood_gap)
        return {"likelihood_gap": gap}

    def shuffler(self, iteration: int) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed("minibatches", self.setup.seed, iteration))

    def state_dict(self) -> StateDict:
        return {
            "policy_optimizer": self.optimizer.state_dict(),
            "sampler": dict(self.sampler.own_weights()),
            "curriculum": self.curriculum.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: StateDict) -> None:
        self.optimizer.load_state_dict(state["policy_optimizer"])
        self.curriculum.load_state_dict(state["curriculum"])
        for name, weight in self.sampler.own_weights().items():
            weight.copy_(state["sampler"][name])

    @torch.no_grad()
    def _example_inputs(self) -> tuple[Batch, Batch]:
        encoded = self.policy.encode(probe_observation(self.setup.spec, 1, self.policy.history))
        return encoded, self.sampler.explore(self.policy.condition(encoded), [np.random.default_rng(0)], 0.0).trace


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch, for `PolicyGradientConfig.policy_loss`. `algo.ratio` says what each of the R ratios covers."""

    log_ratio: Tensor  # [B, R]: log(π / π_old), with gradients
    advantages: Tensor  # [B, R]
    clip_low: Tensor  # [R]: PPO keeps the ratio within 1 - clip_low and 1 + clip_high
    clip_high: Tensor  # [R]
    scores: Scores  # the log-likelihoods and entropies `[B, S, C, D]` that the ratios are summed from


@dataclass
class PolicyGradientConfig(OnPolicyConfig):
    """The settings that PPO and GRPO share. Override `policy_loss` or `advantages` to try an objective of your own."""

    corrects_staleness: ClassVar[bool] = True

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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_spelling(self, PolicyGradientConfig, "advantages", "policy_loss")
        if self.first_step_clip is not None or self.denoising_discount < 1:
            expected = "denoising_step while algo.first_step_clip or algo.denoising_discount is set, as in algo=dppo"
            require(self.ratio == "denoising_step", "algo.ratio", self.ratio, expected)

    def advantages(self, rollout: Rollout, estimates: Tensor) -> Tensor:
        """Return the advantage `[N]` of each of this rank's chunks, given the algorithm's own `estimates` `[N]`."""
        return estimates

    def policy_loss(self, batch: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss `[B, R]` of each ratio, and metrics `[B, R]` by name, whose means are logged.

        The entropy bonus and the KL penalty are added afterwards.
        """
        log_ratio, low, high = batch.log_ratio, batch.clip_low, batch.clip_high
        loss = losses.clipped_policy_loss(log_ratio, batch.advantages, low, high, self.dual_clip)
        return loss, {"clipped": ((log_ratio.expm1() > high) | (log_ratio.expm1() < -low)).float()}

    def keeps_start_weights(self) -> bool:
        return self.start_kl_weight > 0

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """A limit on a product of coordinates is far from the same limit on their mean."""
        if issubclass(other, PolicyGradientConfig) and other.average_coordinates != cls.average_coordinates:
            return "ratio", "clip", "clip_high", "first_step_clip", "target_kl"
        return super().foreign_keys(other)


@dataclass(frozen=True)
class _Targets(Batch):
    advantages: Tensor  # [N, 1]
    start_log_probs: Tensor  # [N, S, C, D] under the starting policy; [N, 0] if they are not needed
    behaviour_log_probs: Tensor  # [N, S, C, D] when acting; [N, 0] unless the rollout is stale


class PolicyGradient(OnPolicy):
    """Follows advantages with the clipped objective. A subclass's `update` estimates them and calls `update_policy`."""

    config: PolicyGradientConfig

    def __init__(self, config: PolicyGradientConfig, sampler: Sampler, setup: Setup) -> None:
        super().__init__(config, sampler, setup)
        self._start_weights = self.optimizer.copy_weights() if config.start_kl_weight else None

    def update_policy(
        self, rollout: Rollout, iteration: int, estimates: Tensor, shuffler: torch.Generator | None = None
    ) -> dict[str, float]:
        """Take the policy's steps along the advantage `estimates` `[N]`. Returns metrics."""
        config, chunks = self.config, rollout.chunks
        advantages = config.advantages(rollout, estimates)
        _require_shape("The result of `advantages`", advantages, estimates.shape)
        mask = losses.ratio_mask(chunks.log_probs, chunks.steps, config.ratio)
        weights = losses.episode_weights(mask, rollout.episode) if config.normalise_length else mask.float()
        start_log_probs = unused = torch.empty(len(advantages), 0)
        if self._start_weights is not None:
            rollout.contexts.fill(rollout.rows)
            with self.optimizer.parallel.scoring(), self.optimizer.using(self._start_weights):
                start_log_probs = self.rescore(rollout, torch.arange(len(advantages)))
        targets = _Targets(advantages[:, None], start_log_probs, chunks.log_probs if rollout.stale else unused)
        return self.optimize(rollout, iteration, self._loss, targets, weights, shuffler, config.target_kl)

    def compare_likelihoods(self, rollout: Rollout, log_probs: Tensor) -> dict[str, float]:
        if not rollout.stale:
            return super().compare_likelihoods(rollout, log_probs)
        # The weights have moved on since the rollout, so the difference is real.
        drift = losses.sum_per_ratio(log_probs - rollout.chunks.log_probs[: len(log_probs)], self.config.ratio)
        return {"behaviour_kl": self.ranks.mean(losses.kl_estimate(drift))}

    def _loss(self, scores: Scores, old_log_probs: Tensor, targets: _Targets) -> tuple[Tensor, dict[str, Tensor]]:
        config, advantages = self.config, targets.advantages
        log_ratio = self._per_ratio(scores.log_probs - old_log_probs, config.average_coordinates)
        if targets.behaviour_log_probs.shape[1]:
            drift = losses.sum_per_ratio(old_log_probs - targets.behaviour_log_probs, config.ratio)  # never averaged
            advantages = advantages * losses.behaviour_weights(drift)
        low, high, discounts = (upload(each, log_ratio.device) for each in self._by_ratio(log_ratio.shape[1]))
        loss, own_metrics = _as_pair(
            config.policy_loss(LossInputs(log_ratio, advantages * discounts, low, high, scores))
        )
        _require_shape("The loss", loss, log_ratio.shape)
        if log_ratio.requires_grad and not loss.requires_grad:
            raise RunError("The loss has no gradient. Compute it from `batch.log_ratio` or `batch.scores`, undetached.")
        metrics = {"kl": losses.kl_estimate(log_ratio), "entropy": self._per_ratio(scores.entropy, average=True)}
        if config.entropy_weight:
            loss = loss - config.entropy_weight * metrics["entropy"]
        if config.start_kl_weight:
            start_kl = losses.kl_estimate(targets.start_log_probs - scores.log_probs)
            metrics["start_kl"] = self._per_ratio(start_kl, config.average_coordinates)
            loss = loss + config.start_kl_weight * metrics["start_kl"]
        if taken := own_metrics.keys() & (metrics.keys() | _CRITIC_METRICS):
            raise RunError(f"`policy_loss` returned the metric {min(taken)}, which is logged already. Rename it.")
        return loss, metrics | own_metrics

    def _per_ratio(self, values: Tensor, average: bool) -> Tensor:
        sums = losses.sum_per_ratio(values, self.config.ratio)
        return sums * (sums.shape[1] / values.shape[1:].numel()) if average else sums

    def _by_ratio(self, ratios: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for each of a chunk's ratios, the clip below 1, the clip above, and the factor on its advantage."""
        config = self.config
        low = losses.denoising_clips(ratios, config.first_step_clip or config.clip, config.clip)
        high = low * ((config.clip_high or config.clip) / config.clip)
        return low, high, losses.denoising_discounts(ratios, config.denoising_discount)


def _as_pair(returned: Any) -> tuple[Tensor, dict[str, Tensor]]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)):
        raise RunError("A loss must return a tensor and a dict of metrics, which may be empty: `return loss, {}`.")
    return returned[0], dict(returned[1])


def _require_shape(what: str, value: Any, shape: torch.Size) -> None:
    """Broadcasting would silently turn another shape into a wrong mean."""
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"has the shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise RunError(f"{what} {found}, and must be a tensor of the shape {list(shape)}. Do not take its mean.")


def _check_gap(gap: float, policy: Policy, limit: float | None) -> None:
    """Stop the run if rounding cannot explain the `gap` between the learner's likelihoods and the rollout's."""
    float32 = _TF32_GAP if policy.device.type == "cuda" else _FLOAT32_GAP
    limit = limit or (_BF16_GAP if policy.reduced_precision else float32)
    if not gap <= limit:
        raise RunError(
            f"With unchanged weights, the learner scores the rollout's actions {gap:.3g} nats per coordinate "
            f"away from the policy that took them (the limit is {limit:g}), so the ratios would be wrong. "
            "Check for dropout, batch statistics, or a context that `forward` changes. If the cause is only "
            "rounding at very low sampler.noise, raise algo.max_likelihood_gap."
        )
