"""Proximal policy optimisation over action chunks (Schulman et al., 2017)."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor, nn

from vla_rl.algorithms.base import Setup, StateDict
from vla_rl.algorithms.losses import HLGauss, gae, standardise, value_loss
from vla_rl.algorithms.on_policy import PolicyGradient, PolicyGradientConfig
from vla_rl.algorithms.optimizer import GuardedAdam, not_finite
from vla_rl.contracts import bounded, derive_seed, require
from vla_rl.rollout.collector import Chunks, Rollout
from vla_rl.sampling.base import Sampler

_HIDDEN = 256


@dataclass
class PPOConfig(PolicyGradientConfig):
    """`algo=ppo`."""

    gamma: float = bounded(0.98, ge=0, le=1)  # per chunk
    gae_lambda: float = bounded(0.7, ge=0, le=1)
    timeout: Literal["terminal", "bootstrap"] = "terminal"  # only with the first does the critic see the time left
    standardise_advantages: bool = True

    critic_warmup: int = bounded(3, ge=0)  # iterations that train the critic alone
    critic_epochs: int = bounded(10, ge=1, le=1000)
    critic_learning_rate: float = bounded(2e-3, gt=0)
    value_head: Literal["scalar", "hl_gauss"] = "scalar"
    value_clip: float | None = bounded(None, gt=0)  # of the scalar head
    value_min: float = 0.0  # the returns that the HL-Gauss head can tell apart
    value_max: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.value_max > self.value_min, "algo.value_max", self.value_max, "above algo.value_min")

    def unused_keys(self) -> dict[str, str]:
        keys = ("value_min", "value_max") if self.value_head == "scalar" else ("value_clip",)
        return super().unused_keys() | dict.fromkeys(keys, f"algo.value_head is {self.value_head}")

    def endless_discount(self) -> float | None:
        return self.gamma if self.timeout == "bootstrap" else None

    def build(self, sampler: Sampler, setup: Setup) -> "PPO":
        return PPO(self, sampler, setup)


@dataclass
class DPPOConfig(PPOConfig):
    """PPO with DPPO's objective (Ren et al., 2024). Its ratios are means over coordinates, hence the small clips."""

    average_coordinates: bool = True
    clip: float = 0.01
    first_step_clip: float | None = 0.001
    denoising_discount: float = 0.99
    dual_clip: float | None = None
    target_kl: float | None = None


class PPO(PolicyGradient):
    config: PPOConfig

    def __init__(self, config: PPOConfig, sampler: Sampler, setup: Setup) -> None:
        super().__init__(config, sampler, setup)
        self.needs_final_features = config.timeout == "bootstrap"
        histogram = HLGauss(config.value_min, config.value_max) if config.value_head == "hl_gauss" else None
        self.critic = Critic(self.policy.feature_size, derive_seed("critic", setup.seed), histogram)
        self.critic.to(self.policy.device)
        self.critic_optimizer = GuardedAdam(dict(self.critic.named_parameters()), config.max_grad_norm)
        self._scales_rewards = not setup.sparse_reward and histogram is None  # a histogram's range is the user's
        self._largest_return = 0.0

    def update(self, rollout: Rollout, iteration: int) -> dict[str, float]:
        config, shuffler = self.config, self.shuffler(iteration)
        values, advantages = self._estimate(rollout.chunks, self._rewards(rollout.chunks), rollout.cut_short)
        metrics = self._update_critic(rollout, values, values + advantages, shuffler)
        if iteration < config.critic_warmup:
            return metrics | self.check_likelihoods(rollout)
        if config.standardise_advantages:
            advantages = standardise(advantages, among=self.ranks.all_gather_cat(advantages))
        return metrics | self.update_policy(rollout, iteration, advantages, shuffler)

    def warming_up(self, done: int) -> str | None:
        return "algo.critic_warmup" if done <= self.config.critic_warmup else None

    def state_dict(self) -> StateDict:
        state = {"critic": self.critic.state_dict(), "critic_optimizer": self.critic_optimizer.state_dict()}
        if self._scales_rewards:
            state["rewards"] = {"largest_return": torch.tensor(self._largest_return, dtype=torch.float64)}
        return super().state_dict() | state

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.critic.load_state_dict(state["critic"])
        self.critic_optimizer.load_state_dict(state["critic_optimizer"])
        if self._scales_rewards:
            self._largest_return = float(state["rewards"]["largest_return"])

    def _rewards(self, chunks: Chunks) -> Tensor:
        """Return the rewards `[N]`. Dense ones are divided by the largest discounted return so far.

        Values then lie within ±1, as those of a success do, so one set of critic settings serves rewards of any unit.
        """
        if not self._scales_rewards:
            return chunks.reward
        zeros = torch.zeros_like(chunks.reward)
        returns = gae(chunks.reward, zeros, zeros, chunks.terminated, chunks.truncated, self.config.gamma, 1.0)
        self._largest_return = max(self._largest_return, float(self.ranks.all_gather_cat(returns).abs().max()))
        return chunks.reward / (self._largest_return or 1.0)

    @torch.no_grad()
    def _estimate(self, chunks: Chunks, rewards: Tensor, cut_short: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the advantages `[N]`. To a critic that sees the clock, a timeout is a true ending.

        An episode that was `cut_short`, as at a success that a classifier missed, has not failed. Its last
        observation is not encoded, so the value before its last chunk, less that chunk's reward, stands in.
        """
        config = self.config
        values = self.critic(*self._critic_inputs(chunks.features, chunks.time_left)).cpu()
        if config.timeout == "bootstrap":
            final_values = self.critic(*self._critic_inputs(chunks.final_features, chunks.time_left)).cpu()
            terminated = chunks.terminated
        else:
            final_values = values - rewards
            terminated = chunks.terminated | (chunks.truncated & ~cut_short)
        return values, gae(rewards, values, final_values, terminated, chunks.truncated, config.gamma, config.gae_lambda)

    def _update_critic(
        self, rollout: Rollout, values: Tensor, returns: Tensor, shuffler: torch.Generator
    ) -> dict[str, float]:
        config, ranks, chunks, applied = self.config, self.ranks, rollout.chunks, []
        for rows in ranks.minibatches(rollout.episode, config.critic_epochs, config.minibatches, shuffler):
            features, clock = self._critic_inputs(chunks.features[rows], chunks.time_left[rows])
            old, target = values[rows].to(features.device), returns[rows].to(features.device)
            share = self.critic.loss(features, clock, old, target, config.value_clip).sum() / ranks.sum(len(rows))
            share.backward()
            ranks.sum_gradients(self.critic.parameters())
            loss = ranks.sum(share.item())
            if self.critic_optimizer.step(loss, config.critic_learning_rate) is not None:
                applied.append(loss)
        if not applied:
            raise not_finite("critic")
        values, returns = ranks.all_gather_cat(values), ranks.all_gather_cat(returns)
        variance = float(returns.var(correction=0))
        explained = 1 - float((returns - values).var(correction=0)) / variance if variance > 0 else 0.0
        return {"value_loss": fmean(applied), "explained_variance": explained}

    def _critic_inputs(self, features: Tensor, time_left: Tensor) -> tuple[Tensor, Tensor]:
        clock = time_left if self.config.timeout == "terminal" else torch.ones_like(time_left)
        return features.to(self.policy.device), clock.to(self.policy.device)


class Critic(nn.Module):
    """The value network. It reads stored features `[B, F]`, so its gradients never reach the policy.

    `time_left` `[B]` is the fraction of the step limit that is still to go.
    """

    def __init__(self, feature_size: int, seed: int, histogram: HLGauss | None = None) -> None:
        super().__init__()
        self.histogram = histogram
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.layers = nn.Sequential(
                nn.Linear(feature_size + 1, _HIDDEN),
                nn.LayerNorm(_HIDDEN),
                nn.SiLU(),
                nn.Linear(_HIDDEN, _HIDDEN),
                nn.SiLU(),
            )
            self.value = nn.Linear(_HIDDEN, histogram.bins if histogram else 1)
            nn.init.normal_(self.value.weight, std=0.01 / _HIDDEN**0.5)  # far below any reward
        self.value.bias.data.copy_(histogram.logits_near_zero() if histogram else torch.zeros(1))

    def forward(self, features: Tensor, time_left: Tensor) -> Tensor:
        """Return the values `[B]`."""
        output = self._output(features, time_left)
        return self.histogram.decode(output) if self.histogram else output[:, 0]

    def loss(self, features: Tensor, time_left: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
        """Return the loss `[B]`. A histogram needs no clipping to the `old` values: its gradients are bounded."""
        output = self._output(features, time_left)
        return self.histogram.loss(output, returns) if self.histogram else value_loss(output[:, 0], old, returns, clip)

    def _output(self, features: Tensor, time_left: Tensor) -> Tensor:
        return self.value(self.layers(torch.cat([features, 4 * time_left[:, None] - 2], dim=1)))
