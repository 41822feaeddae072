"""Proximal policy optimisation over action chunks (Schulman et al., 2017)."""

import time
from statistics import fmean

import torch
from torch import Tensor

from vla_rl.algorithms.base import Iteration, StateDict
from vla_rl.algorithms.critic import Critic
from vla_rl.algorithms.hl_gauss import HLGauss
from vla_rl.algorithms.losses import gae, standardise
from vla_rl.algorithms.on_policy import OnPolicy, phases
from vla_rl.algorithms.optimizer import GuardedAdam, not_finite
from vla_rl.algorithms.ppo_config import PPOConfig
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts import Env, EnvSpec, Episode, derive_seed
from vla_rl.rollout.collector import Chunks, Rollout
from vla_rl.rollout.play import OnFinish


class PPO(OnPolicy):
    config: PPOConfig

    def __init__(self, config: PPOConfig, scorer: Scorer, seed: int) -> None:
        super().__init__(config, scorer, seed)
        self.final_features = config.timeout == "bootstrap"
        histogram = HLGauss(config.value_min, config.value_max) if config.value_head == "hl_gauss" else None
        self.critic = Critic(self.policy.feature_size, derive_seed("critic", seed), histogram).to(self.policy.device)
        self.critic_optimizer = GuardedAdam(dict(self.critic.named_parameters()), config.max_grad_norm)

    def plan(self, spec: EnvSpec, number: int) -> list[Episode]:
        return self.curriculum.plan(spec, range(number * self.config.episodes, (number + 1) * self.config.episodes))

    def iterate(self, env: Env, number: int, on_finish: OnFinish) -> Iteration:
        started = time.perf_counter()
        exploration, outcomes = self.explore(env, number, on_finish)
        self.curriculum.observe(outcomes)
        rollout, collected = exploration.rollout(), time.perf_counter()
        early = [each.steps < env.spec.task_of(each.episode).max_steps for each in rollout.outcomes]
        metrics = self.update(rollout, number, torch.tensor(early)[rollout.episode])
        return Iteration(outcomes, exploration.reward, metrics, phases(started, collected, exploration.inference_s))

    def warming_up(self, done: int) -> str | None:
        return "algo.critic_warmup" if done <= self.config.critic_warmup else None

    def update(self, rollout: Rollout, number: int, early: Tensor | None = None) -> dict[str, float]:
        """`early` `[N]`: whether each chunk's episode ended before its step limit."""
        config, shuffler = self.config, self.shuffler(number)
        values, advantages = self._estimate(rollout.chunks, early)
        metrics = self._update_critic(rollout, values, values + advantages, shuffler)
        if number < config.critic_warmup:
            return metrics | self.policy_update.check(rollout, shuffler)
        if config.standardise_advantages:
            advantages = standardise(advantages, among=self.ranks.all_gather_cat(advantages))
        return metrics | self.policy_update.run(rollout, advantages, config.annealed(number), shuffler)

    @torch.no_grad()
    def _estimate(self, chunks: Chunks, early: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Values and advantages `[N]`. To a critic that sees the clock, a timeout is a true ending.

        An episode that was cut off `early`, as at a success that a classifier missed, has not failed. Its last
        observation is not encoded, so the value before its last chunk stands in.
        """
        config = self.config
        values = self.critic(*self._inputs(chunks.features, chunks.time_left)).cpu()
        if config.timeout == "bootstrap":
            final, terminated = self.critic(*self._inputs(chunks.final_features, chunks.time_left)), chunks.terminated
        else:
            timed_out = chunks.truncated if early is None else chunks.truncated & ~early
            final, terminated = values, chunks.terminated | timed_out
        gamma, lam = config.gamma, config.gae_lambda
        return values, gae(chunks.reward, values, final.cpu(), terminated, chunks.truncated, gamma, lam)

    def _update_critic(
        self, rollout: Rollout, values: Tensor, returns: Tensor, shuffler: torch.Generator
    ) -> dict[str, float]:
        config, ranks, chunks, applied = self.config, self.ranks, rollout.chunks, []
        for index in ranks.minibatches(rollout.episode, config.critic_epochs, config.minibatches, shuffler):
            features, clock = self._inputs(chunks.features[index], chunks.time_left[index])
            old, target = values[index].to(features.device), returns[index].to(features.device)
            share = self.critic.loss(features, clock, old, target, config.value_clip).sum() / ranks.sum(len(index))
            share.backward()
            ranks.sum_gradients(self.critic.parameters())
            if self.critic_optimizer.step(loss := ranks.sum(share.item()), config.critic_learning_rate) is not None:
                applied.append(loss)
        if not applied:
            raise not_finite("critic")
        values, returns = ranks.all_gather_cat(values), ranks.all_gather_cat(returns)
        spread = float(returns.var(correction=0))
        explained = 1 - float((returns - values).var(correction=0)) / spread if spread > 0 else 0.0
        return {"value_loss": fmean(applied), "explained_variance": explained}

    def _inputs(self, features: Tensor, time_left: Tensor) -> tuple[Tensor, Tensor]:
        clock = time_left if self.config.timeout == "terminal" else torch.ones_like(time_left)
        return features.to(self.policy.device), clock.to(self.policy.device)

    def parts(self) -> StateDict:
        return super().parts() | {"critic": self.critic.state_dict(), "critic_optimizer": self.critic_optimizer.state()}

    def load_parts(self, parts: StateDict) -> None:
        super().load_parts(parts)
        self.critic.load_state_dict(parts["critic"])
        self.critic_optimizer.load_state(parts["critic_optimizer"])
