"""Soft actor-critic (Haarnoja et al., 2018) as SERL has it: entropy enters the actor's loss, and not the values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.algorithms.base import StateDict
from vla_rl.algorithms.off_policy.agent import ActorNetwork, EncodedObservation, OffPolicyAgent
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.learner import ActorCritic
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.contracts import bounded

_LOG_STD_MIDDLE, _LOG_STD_RANGE = -0.7, 4.0  # the first deviation is 0.5
_LARGEST_LOG_STD = 1.0
_TEMPERATURE_RATE = 3e-3


@dataclass
class SACConfig(OffPolicyConfig):
    """The settings that DSRL and RLPD share."""

    temperature: float = bounded(0.01, gt=0)  # the weight of entropy, at first
    target_entropy: float = bounded(-0.5, lt=0.69)  # nats per coordinate, for the temperature; ln 2 is the most


def squashed(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return tanh(mean + std·noise) `[B, A]` and its log-density `[B]`, from a head's `outputs` `[B, 2A]`."""
    mean, spread = outputs.chunk(2, dim=1)
    log_std = _LOG_STD_MIDDLE + _LOG_STD_RANGE * (spread / _LOG_STD_RANGE).tanh()
    log_std = log_std.clamp(max=_LARGEST_LOG_STD)
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # log(1 − tanh²), without cancellation
    return raw.tanh(), (-0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi) - log_slope).sum(dim=1)


class SACAgent(OffPolicyAgent):
    """Deployed, it takes its median choice."""

    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        outputs = self.network.head(self.network.encoder(encoded))
        return squashed(outputs, torch.zeros_like(outputs[:, : self.choices]) if noise is None else noise)[0]


class SoftActorCritic(ActorCritic):
    config: SACConfig

    def __init__(self, config: SACConfig, network: ActorNetwork, seed: int, sparse_reward: bool = True) -> None:
        super().__init__(config, network, seed, sparse_reward)
        self._choices = network.choices
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature), device=self.device))
        self._temperature_optimizer = GuardedAdam({"log": self.log_temperature}, config.max_grad_norm)

    def next_action(self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator) -> Tensor:
        return self._sample(features, generator)[0]

    def actor_loss(
        self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        choice, log_density = self._sample(features, generator)
        temperature, entropy = self.log_temperature.exp().item(), -log_density.mean().item() / self._choices
        excess = entropy - self.config.target_entropy
        self.log_temperature.grad = torch.full_like(self.log_temperature, excess)
        self._temperature_optimizer.step(excess, _TEMPERATURE_RATE)
        loss = temperature * log_density.mean() - self.critics(features, choice).mean()
        return loss, {"entropy": entropy, "temperature": temperature}

    def state_dict(self) -> StateDict:
        own = {
            "temperature": {"log": self.log_temperature.data},
            "temperature_optimizer": self._temperature_optimizer.state_dict(),
        }
        return super().state_dict() | own

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.log_temperature.data.copy_(state["temperature"]["log"])
        self._temperature_optimizer.load_state_dict(state["temperature_optimizer"])

    def _sample(self, features: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        outputs = self.network.head(features)
        return squashed(outputs, self.normal(outputs[:, : self._choices].shape, generator))
