"""Residual RL (ResFiT; Ankile et al., 2025): TD3 on a bounded correction to each action of a frozen policy."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import Blueprint, Look, Network, OffPolicyAgent
from vla_rl.algorithms.off_policy.base import Base
from vla_rl.algorithms.off_policy.beginning import load_base, new_agent, new_loop
from vla_rl.algorithms.off_policy.config import ResidualConfig
from vla_rl.algorithms.off_policy.learner import Learner
from vla_rl.algorithms.off_policy.loop import OffPolicy
from vla_rl.algorithms.off_policy.senses import Percept
from vla_rl.contracts import EnvSpec, Observation
from vla_rl.contracts.errors import require
from vla_rl.policy import Agent, Memory
from vla_rl.sampling.deployment import Sampled

_CHEAP_PARAMETERS = 5_000_000  # a larger base is too slow to encode before every action
_TARGET_NOISE_LIMIT = 2.5  # standard deviations
_GAIN_PACE = 5.0  # Adam moves each number alike, and a gain is one number where the head has thousands


def gains(network: Network) -> Tensor:
    """`[D]`: by how much of itself each coordinate of the base's action is enlarged."""
    return network.get_buffer("gain_bound") * (_GAIN_PACE * network.head.get_parameter("gain")).tanh()


def shares(network: Network, features: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """The correction as a share of the bounds, and what it would be without the gains."""
    outputs, bounds = network.head(features), network.get_buffer("bounds")
    own = outputs.tanh()
    if not hasattr(network.head, "gain"):
        return own, own
    return (outputs + gains(network) * base / bounds.where(bounds > 0, torch.inf)).tanh(), own


def combine(network: Network, base: Tensor, share: Tensor) -> Tensor:
    return (base + network.get_buffer("bounds") * share.clamp(-1, 1)).clamp(-1, 1)


class Corrected(OffPolicyAgent):
    """action = clip(base + bounds·share), where the network gives the share in [-1, 1]."""

    algorithm = "residual"
    noise = 0.0  # while exploring

    def __init__(self, blueprint: Blueprint, base: Base) -> None:
        size = blueprint.conventions.action.size
        super().__init__(blueprint, base, choices=size, outputs=size, base_size=size)
        self.network.register_buffer("bounds", torch.tensor(blueprint.acting["bounds"]).float(), persistent=False)
        if gain_bound := blueprint.acting.get("gain_bound"):
            self.network.register_buffer("gain_bound", torch.tensor(float(gain_bound)), persistent=False)
            self.network.head.register_parameter("gain", nn.Parameter(torch.zeros(size)))
        self._ask = self.base.act  # a method, so that an agent which stands in for the base is no submodule

    @torch.no_grad()
    def look(self, observation: Observation, memories: Sequence[Memory]) -> Look:
        """Takes the next of the base's actions, which is asked for a chunk only when it has none left."""
        look = super().look(observation, memories)
        queues = [each.kept.setdefault(self, deque()) for each in memories]
        if empty := [row for row, queue in enumerate(queues) if not queue]:
            theirs = [memories[row] for row in empty]
            if look.context is None:
                chunks = self._ask(observation.take(empty), theirs)
            else:
                chunks = self.open_base.act_on(look.context[torch.tensor(empty)], theirs)
            for row, chunk in zip(empty, chunks, strict=True):
                queues[row].extend(chunk)
        base = torch.from_numpy(np.stack([queue.popleft() for queue in queues])).float().to(self.device)
        # Clipping would hide an infinite action from the environment, which refuses it.
        return replace(look, percept=replace(look.percept, base=base.where(base.isinf(), base.clamp(-1, 1))))

    def choose(self, percept: Percept, noise: Tensor | None) -> Tensor:
        share, _ = shares(self.network, self.network.encoder(percept), percept.base)
        return combine(self.network, percept.base, share if noise is None else share + self.noise * noise)

    def execute(self, look: Look, choice: Tensor) -> np.ndarray:
        return choice[:, None].cpu().numpy()

    @contextmanager
    def watching(self) -> Iterator[None]:
        live, self._ask = self._ask, self.base.act
        try:
            yield
        finally:
            self._ask = live

    def _running_ahead(self, wrap: Callable[[Agent], Agent]) -> Agent:
        """Only the base runs ahead, since a correction answers the present observation."""
        if not self.blueprint.senses.frozen:
            self._ask = wrap(self.base).act
        return self


class ResidualLearner(Learner):
    config: ResidualConfig

    def __init__(self, config: ResidualConfig, network: Network, seed: int) -> None:
        super().__init__(config, network, seed)
        bounds = network.get_buffer("bounds")
        self._free, self._scale = bounds > 0, bounds.where(bounds > 0, 1.0)

    def critic_action(self, choice: Tensor, percept: Percept) -> Tensor:
        """The combined action as a share of the bounds, which makes a small correction a large input."""
        return (choice - percept.base) / self._scale

    def next_action(self, features: Tensor, percept: Percept, generator: torch.Generator) -> Tensor:
        share, _ = shares(self.network, features, percept.base)
        noise = self.normal(share.shape, generator).clamp(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
        action = combine(self.network, percept.base, share + self.config.target_noise * noise)
        return self.critic_action(action, percept)

    def actor_loss(
        self, features: Tensor, percept: Percept, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        share, own = shares(self.network, features, percept.base)
        values = self.critics(features, self.critic_action(combine(self.network, percept.base, share), percept))
        metrics = {"correction": share[:, self._free].square().mean().sqrt().item()}
        if self.config.gain_bound:
            metrics["gain"] = gains(self.network)[self._free].mean().item()
        return self.config.penalty * own[:, self._free].square().mean() - values.mean(), metrics


def bounds_for(config: ResidualConfig, spec: EnvSpec) -> list[float]:
    """An action spec does not say whether there is a gripper. Fingers in the state, or a seventh coordinate, do."""
    action, cartesian = spec.action, spec.action.space == "cartesian"
    if config.bounds is not None:
        require(len(config.bounds) == action.size, "algo.bounds", config.bounds, f"{action.size} numbers: one for each")
        return [float(each) for each in config.bounds]
    gripper = action.size > 1 and ("finger_pos" in spec.state or (cartesian and action.size == 7))
    arm = [
        config.rotation_bound if cartesian and 3 <= n < 6 <= action.size else config.bound
        for n in range(action.size - gripper)
    ]
    return arm + [config.gripper_bound] * gripper


def start(config: ResidualConfig, setup: Setup) -> OffPolicy:
    bounds, base = bounds_for(config, setup.spec), load_base(setup)
    cheap = isinstance(base.agent, Sampled) and sum(map(torch.numel, base.agent.parameters())) < _CHEAP_PARAMETERS
    agent = new_agent(Corrected, config, setup, base, frozen=cheap, bounds=bounds, gain_bound=config.gain_bound)
    assert isinstance(agent, Corrected)
    agent.noise = config.noise
    return new_loop(
        agent, ResidualLearner(config, agent.network, setup.seed), setup, f"Corrections stay within ±{bounds}."
    )
