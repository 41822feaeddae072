"""Proximal policy optimisation over action chunks (Schulman et al., 2017)."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from vla_rl.algorithms import losses
from vla_rl.algorithms.advantages import gae, standardise
from vla_rl.algorithms.base import Algorithm, Iteration
from vla_rl.algorithms.critic import Critic
from vla_rl.algorithms.likelihoods import borrowed_weights, checked_gap, rescore
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.algorithms.ppo_config import PPOConfig
from vla_rl.contracts import Env, EnvSpec, RunError
from vla_rl.contracts.episode import derive_seed
from vla_rl.evaluation.plans import training_plan
from vla_rl.policy import Batch
from vla_rl.rollout.collector import Chunks, Rollout, check_memory, collect_rollout
from vla_rl.rollout.play import Outcome
from vla_rl.sampling.base import Sampler


@dataclass(frozen=True)
class Targets(Batch):
    advantage: Tensor  # [N]
    log_probs: Tensor  # [N, S, C, D] before the update
    start_log_probs: Tensor  # [N, S, C, D] under the starting policy, if that is used
    mask: Tensor  # [N, R]


class PPO(Algorithm):
    def __init__(self, config: PPOConfig, sampler: Sampler, seed: int) -> None:
        self.config, self.sampler, self.policy, self.seed = config, sampler, sampler.policy, seed
        self.critic = Critic(self.policy.feature_size, derive_seed("critic", seed)).to(self.policy.device)
        self.policy_optimizer = GuardedAdam(self.policy.trainable(), config.max_grad_norm)
        self.critic_optimizer = GuardedAdam(dict(self.critic.named_parameters()), config.max_grad_norm)
        kept = self.policy.trainable() if config.start_kl_weight else {}
        self._start = {name: weight.detach().to("cpu", copy=True) for name, weight in kept.items()}

    def check(self, spec: EnvSpec) -> None:
        check_memory(self.policy, spec, self.config.episodes)

    def iterate(self, env: Env, number: int, on_finish: Callable[[Outcome], None]) -> Iteration:
        config, started = self.config, time.perf_counter()
        annealed = min(number / config.anneal_iterations, 1.0)
        plan = training_plan(env.spec, self.seed, number, config.episodes)
        bootstrap = config.timeout == "bootstrap"
        rollout = collect_rollout(env, plan, self.sampler, self.seed, annealed, bootstrap, on_finish)
        collected = time.perf_counter()
        metrics = self.update(rollout, number, annealed)
        seconds = {
            "simulate": collected - started - rollout.inference_s,
            "infer": rollout.inference_s,
            "update": time.perf_counter() - collected,
        }
        return Iteration(rollout.outcomes, float(rollout.chunks.reward.sum()), metrics, seconds)

    def update(self, rollout: Rollout, number: int, annealed: float) -> dict[str, float]:
        config, chunks = self.config, rollout.chunks
        shuffler = torch.Generator().manual_seed(derive_seed("minibatches", self.seed, number))

        # The learner's own scores are the old likelihoods, so the first ratio is 1 whatever rounding did.
        log_probs = rescore(self.sampler, rollout, config.micro_batch)
        metrics = {"likelihood_gap": checked_gap(chunks.log_probs, log_probs, self.policy, config.max_gap)}

        values, advantages = self._estimate(chunks)
        metrics |= self._update_critic(chunks, values, values + advantages, shuffler)
        if number < config.critic_warmup:
            return metrics

        start_log_probs = log_probs
        if self._start:
            with borrowed_weights(self.policy, self._start):
                start_log_probs = rescore(self.sampler, rollout, config.micro_batch)
        mask = losses.ratio_mask(log_probs, chunks.steps, config.ratio)
        targets = Targets(standardise(advantages), log_probs, start_log_probs, mask)
        rate = config.learning_rate * (1 - annealed * (1 - config.final_learning_rate_scale))
        return metrics | self._update_policy(rollout, targets, rate, shuffler)

    def _update_policy(
        self, rollout: Rollout, targets: Targets, rate: float, shuffler: torch.Generator
    ) -> dict[str, float]:
        applied: dict[str, list[float]] = defaultdict(list)
        skipped = 0
        for minibatch in self._minibatches(len(targets), self.config.epochs, shuffler):
            totals: dict[str, float] = defaultdict(float)
            count = int(targets.mask[minibatch].sum())
            for index in minibatch.split(self.config.micro_batch):
                terms = self._policy_terms(rollout, index, targets[index].to(self.policy.device), count)
                terms["policy_loss"].backward()
                for name, term in terms.items():
                    totals[name] += term.item()
            if self.config.target_kl is not None and totals["kl"] > self.config.target_kl:
                self.policy_optimizer.discard()
                break
            if (norm := self.policy_optimizer.step(totals["policy_loss"], rate)) is None:
                skipped += 1
                continue
            for name, value in {**totals, "grad_norm": norm}.items():
                applied[name].append(value)
        if skipped and not applied:
            raise _not_finite("policy")
        counts = {"policy_steps": len(applied.get("kl", ())), "skipped_steps": skipped, "learning_rate": rate}
        return {name: fmean(values) for name, values in applied.items()} | counts

    def _policy_terms(self, rollout: Rollout, index: Tensor, targets: Targets, count: int) -> dict[str, Tensor]:
        """A micro-batch's share of the loss and the statistics of a minibatch with `count` ratios."""
        config = self.config
        decisions = rollout.decisions(index).to(self.policy.device)
        log_probs = self.sampler.score(decisions.context, decisions.trace)
        log_ratio = losses.sum_per_ratio(log_probs - targets.log_probs, config.ratio)
        loss = losses.clipped_policy_loss(log_ratio, targets.advantage[:, None], config.clip, config.dual_clip)
        terms = {
            "kl": losses.kl_estimate(log_ratio),
            "clipped": (log_ratio.expm1().abs() > config.clip).float(),
        }
        if self._start:
            start_kl = losses.kl_estimate(targets.start_log_probs - log_probs)
            terms["start_kl"] = losses.sum_per_ratio(start_kl, config.ratio)
            loss = loss + config.start_kl_weight * terms["start_kl"]
        terms["policy_loss"] = loss
        return {name: losses.masked_share(term, targets.mask, count) for name, term in terms.items()}

    @torch.no_grad()
    def _estimate(self, chunks: Chunks) -> tuple[Tensor, Tensor]:
        """Values and advantages `[N]`. To a critic that sees the clock, a timeout is a true ending."""
        config = self.config
        values = self._value(chunks.features, chunks.time_left).cpu()
        if config.timeout == "bootstrap":
            final, terminated = self._value(chunks.final_features, chunks.time_left).cpu(), chunks.terminated
        else:
            final, terminated = torch.zeros_like(values), chunks.terminated | chunks.truncated
        return values, gae(chunks.reward, values, final, terminated, chunks.truncated, config.gamma, config.gae_lambda)

    def _update_critic(
        self, chunks: Chunks, values: Tensor, returns: Tensor, shuffler: torch.Generator
    ) -> dict[str, float]:
        applied = []
        for index in self._minibatches(len(chunks), self.config.critic_epochs, shuffler):
            estimate = self._value(chunks.features[index], chunks.time_left[index]).cpu()
            loss = losses.value_loss(estimate, values[index], returns[index], self.config.value_clip).mean()
            loss.backward()
            if self.critic_optimizer.step(loss.item(), self.config.critic_learning_rate) is not None:
                applied.append(loss.item())
        if not applied:
            raise _not_finite("critic")
        spread = float(returns.var(correction=0))
        explained = 1 - float((returns - values).var(correction=0)) / spread if spread > 0 else 0.0
        return {"value_loss": fmean(applied), "explained_variance": explained}

    def _value(self, features: Tensor, time_left: Tensor) -> Tensor:
        clock = time_left if self.config.timeout == "terminal" else torch.ones_like(time_left)
        return self.critic(features.to(self.policy.device), clock.to(self.policy.device))

    def _minibatches(self, size: int, epochs: int, shuffler: torch.Generator) -> Iterator[Tensor]:
        for _ in range(epochs):
            yield from torch.randperm(size, generator=shuffler).tensor_split(min(self.config.minibatches, size))

    def state(self) -> dict[str, Tensor]:
        parts = {
            "critic": self.critic.state_dict(),
            "critic_optimizer": self.critic_optimizer.state(),
            "policy_optimizer": self.policy_optimizer.state(),
        }
        return {f"{part}:{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            part, name = key.split(":", 1)
            parts[part][name] = tensor
        self.critic.load_state_dict(parts["critic"])
        self.critic_optimizer.load_state(parts["critic_optimizer"])
        self.policy_optimizer.load_state(parts["policy_optimizer"])


def _not_finite(network: str) -> RunError:
    return RunError(
        f"Every {network} loss of this iteration was NaN or infinite, so its weights were left as they were. "
        "Check the simulator's rewards and state, and the policy's normalisation statistics."
    )
