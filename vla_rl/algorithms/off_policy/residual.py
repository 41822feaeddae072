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
from vla_rl.contracts import ActionSpec, Conversion, EnvSpec, Observation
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
    return (base + network.get_buffer("bounds") * share.clamp(-1, 1)).clamp(*network.get_buffer("limits"))


class Corrected(OffPolicyAgent):
    """action = clip(base + bounds·share), where the network gives the share in [-1, 1].

    Choices, bounds and the base's part of a percept are normalised, so that each bounded range runs from -1 to 1.
    """

    algorithm = "residual"
    queues_actions = True
    noise = 0.0  # while exploring

    def __init__(self, blueprint: Blueprint, base: Base) -> None:
        action = blueprint.conventions.action
        super().__init__(blueprint, base, choices=action.size, outputs=action.size, base_size=action.size)
        middle, half = action.scale
        self._to_env = Conversion(tuple(range(action.size)), tuple(half.tolist()), tuple(middle.tolist()))
        self._from_env = self._to_env.inverse
        buffers = {"bounds": blueprint.acting["bounds"], "limits": self._from_env(np.stack(action.limits))}
        if gain_bound := blueprint.acting.get("gain_bound"):
            # Enlarging a target would move it away from an arbitrary origin.
            targets = [part.mode == "absolute" and not action.rescaled for part in action.coordinates]
            buffers["gain_bound"] = np.where(targets, 0.0, gain_bound)
            self.network.head.register_parameter("gain", nn.Parameter(torch.zeros(action.size)))
        for name, values in buffers.items():
            self.network.register_buffer(name, torch.tensor(values).float(), persistent=False)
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
        proposed = self._from_env(np.stack([queue.popleft() for queue in queues]).astype(np.float32))
        base = torch.from_numpy(proposed).to(self.device)
        # Clipping would hide an infinite action from the environment, which refuses it.
        base = base.where(base.isinf(), base.clamp(*self.network.get_buffer("limits")))
        return replace(look, percept=replace(look.percept, base=base))

    def choose(self, percept: Percept, noise: Tensor | None) -> Tensor:
        share, _ = shares(self.network, self.network.encoder(percept), percept.base)
        return combine(self.network, percept.base, share if noise is None else share + self.noise * noise)

    def execute(self, look: Look, choice: Tensor) -> np.ndarray:
        return self._to_env(choice[:, None].cpu().numpy())

    def chosen(self, choice: Tensor, executed: Tensor) -> Tensor:
        return self._from_env(executed[:, 0])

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
    """As shares of half each coordinate's range."""
    action = spec.action
    if config.bounds is not None:
        require(len(config.bounds) == action.size, "algo.bounds", config.bounds, f"{action.size} numbers: one for each")
        return [float(each) for each in config.bounds]
    by_kind = {"rotation": config.rotation_bound, "gripper": config.gripper_bound}
    # Joints with the default `gripper_*` keys may end in a joint, for which a gripper's bound is too wide.
    unstated = (action.gripper_close, action.gripper_open) == (ActionSpec.gripper_close, ActionSpec.gripper_open)
    if unstated and action.space == "joint" and not {"finger_pos", "gripper_pos"} & spec.state.keys():
        del by_kind["gripper"]
    return [by_kind.get(part.kind, config.bound) for part in action.coordinates]


def start(config: ResidualConfig, setup: Setup) -> OffPolicy:
    bounds, base = bounds_for(config, setup.spec), load_base(setup)
    cheap = isinstance(base.agent, Sampled) and sum(map(torch.numel, base.agent.parameters())) < _CHEAP_PARAMETERS
    agent = new_agent(Corrected, config, setup, base, frozen=cheap, bounds=bounds, gain_bound=config.gain_bound)
    assert isinstance(agent, Corrected)
    agent.noise = config.noise
    return new_loop(
        agent, ResidualLearner(config, agent.network, setup.seed), setup, f"Corrections stay within ±{bounds}."
    )
