"""The critics' update, which the algorithms share. It needs neither an environment nor the base."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from vla_rl.algorithms.hl_gauss import HLGauss
from vla_rl.algorithms.off_policy.agent import Network
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.guard import Directive
from vla_rl.algorithms.off_policy.inputs import Percept
from vla_rl.algorithms.off_policy.networks import Critics, random_shift, seeded
from vla_rl.algorithms.off_policy.replay import Transitions
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.algorithms.parts import Parts
from vla_rl.contracts.episode import derive_seed


class Learner(ABC):
    has_demonstrations = False

    def __init__(self, config: OffPolicyConfig, network: Network, seed: int) -> None:
        self.config, self.network, self.device, self.updates = config, network, network.trained.device, 0
        histogram = HLGauss(0.0, 1.0) if config.value_head == "hl_gauss" else None
        with seeded(derive_seed("critic", seed)):
            critics = Critics(config.critics, self.network.encoder.size + network.choices, config.hidden, histogram)
        self.critics = critics.to(self.device)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        by_critic = dict(self.critics.named_parameters()) | dict(self.network.encoder.named_parameters("encoder"))
        self._critic_optimizer = GuardedAdam(by_critic, config.max_grad_norm)
        self._actor_optimizer = self._new_actor_optimizer()
        self.returns, self._held = 0, False
        self._actor_from = config.critic_only_updates  # the last update that leaves the actor alone

    def follow(self, directive: Directive) -> None:
        self._held = directive.holds_actor
        if directive.returns > self.returns:
            self.returns = directive.returns
            self.restart_actor()

    @torch.no_grad()
    def restart_actor(self) -> None:
        """Its outputs are zero again, and it waits for the critics as it did at the start."""
        head = self.network.head
        for weight in (*head[-1].parameters(), *head.parameters(recurse=False)):
            weight.zero_()
        self.network.trained.fill_(False)
        self._actor_optimizer = self._new_actor_optimizer()
        self._actor_from = self.updates + self.config.critic_only_updates

    def test_critics(self, newest: Callable[[], Transitions], success: bool) -> None:  # noqa: B027 - optional
        """`newest` gives an episode up to its first takeover, if it has one. No update has drawn from it yet."""

    @property
    def actor_learns(self) -> bool:
        return self.updates > self._actor_from and not self._held

    def critic_action(self, choice: Tensor, percept: Percept) -> Tensor:
        """A stored choice as the critics take it."""
        return choice

    @abstractmethod
    def next_action(self, features: Tensor, percept: Percept, generator: torch.Generator) -> Tensor:
        """What the target assumes that the actor does, as the critics take it."""

    @abstractmethod
    def actor_loss(
        self, features: Tensor, percept: Percept, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        """The scalar loss, and metrics."""

    def update(self, batch: Transitions, generator: torch.Generator) -> dict[str, float]:
        """One step of the critics and, if it is due, of the actor. A step that is not finite has no metrics."""
        config, batch = self.config, batch.to(self.device)
        metrics: dict[str, float] = {}
        targets = self.target(batch, generator)
        features = self._encode(batch.percept, generator)
        loss = self.critics.loss(features, self.critic_action(batch.choice, batch.percept), targets).mean()
        loss.backward()
        if self._critic_optimizer.step(loss.item(), config.critic_learning_rate) is not None:
            metrics |= {"value_loss": loss.item(), "value": targets.mean().item()}
        with torch.no_grad():
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                slow.lerp_(fast, config.target_rate)

        self.updates += 1
        if self.actor_learns and self.updates % config.actor_every == 0:
            loss, found = self.actor_loss(features.detach(), batch.percept, generator)
            loss.backward(inputs=list(self.network.head.parameters()))
            if self._actor_optimizer.step(loss.item(), config.actor_learning_rate) is not None:
                metrics |= {"policy_loss": loss.item(), **found}
                self.network.trained.fill_(True)
        return metrics

    @torch.no_grad()
    def target(self, batch: Transitions, generator: torch.Generator) -> Tensor:
        """`[B]`. With one reward of 1 at the end, no true value lies outside [0, 1]."""
        config, features = self.config, self._encode(batch.later, generator)
        members = None
        if config.critic_subset < config.critics:
            members = torch.randperm(config.critics, generator=generator)[: config.critic_subset].to(self.device)
        values = self.targets(features, self.next_action(features, batch.later, generator), members)
        return batch.reward + batch.discount * values.amin(dim=0).clamp(0, 1)

    def normal(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator).to(self.device)

    def parts(self) -> Parts:
        counts = {"updates": self.updates, "returns": self.returns, "held": self._held, "actor_from": self._actor_from}
        return {
            "critics": self.critics.state_dict(),
            "targets": self.targets.state_dict(),
            "critic_optimizer": self._critic_optimizer.state(),
            "actor_optimizer": self._actor_optimizer.state(),
            "learner": {name: torch.tensor(value) for name, value in counts.items()},
        }

    def load_parts(self, parts: Parts) -> None:
        self.critics.load_state_dict(parts["critics"])
        self.targets.load_state_dict(parts["targets"])
        self._critic_optimizer.load_state(parts["critic_optimizer"])
        self._actor_optimizer.load_state(parts["actor_optimizer"])
        counts = parts["learner"]
        self.updates, self.returns = int(counts["updates"]), int(counts.get("returns", 0))
        self._held, self._actor_from = bool(counts.get("held")), int(counts.get("actor_from", self._actor_from))

    def _new_actor_optimizer(self) -> GuardedAdam:
        return GuardedAdam(dict(self.network.head.named_parameters()), self.config.max_grad_norm)

    def _encode(self, percept: Percept, generator: torch.Generator) -> Tensor:
        frames = random_shift(percept.frames, self.config.random_shift, generator)
        return self.network.encoder(replace(percept, frames=frames))
