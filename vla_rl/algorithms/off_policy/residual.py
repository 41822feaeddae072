"""Residual RL (ResFiT; Ankile et al., 2025): TD3 on a bounded correction to each action of a frozen policy."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.algorithms.base import Setup, StateDict
from vla_rl.algorithms.off_policy.agent import (
    ActorNetwork,
    AgentInput,
    AgentSpec,
    EncodedObservation,
    FrozenPolicy,
    OffPolicyAgent,
)
from vla_rl.algorithms.off_policy.algorithm import OffPolicy
from vla_rl.algorithms.off_policy.beginning import load_base, new_agent, new_loop
from vla_rl.algorithms.off_policy.config import ResidualConfig
from vla_rl.algorithms.off_policy.corrections import Corrections, bounds_for
from vla_rl.algorithms.off_policy.guard import Directive
from vla_rl.algorithms.off_policy.learner import ActorCritic
from vla_rl.algorithms.off_policy.replay import Transitions
from vla_rl.algorithms.off_policy.residual_guard import ResidualGuard
from vla_rl.contracts import Conversion, Observation
from vla_rl.policy import Agent, Memory
from vla_rl.sampling.deployment import SampledPolicy

_CHEAP_PARAMETERS = 5_000_000  # a larger base is too slow to encode before every action
_TARGET_NOISE_LIMIT = 2.5  # standard deviations
_GAIN_PACE = 5.0  # Adam moves each number alike, and a gain is one number where the head has thousands
_PENALTY_GROWTH = 3.0  # with each return to the base
_SKILL_EPISODES = 64  # the latest


def gains(network: ActorNetwork) -> Tensor:
    """`[D]`: by how much of itself each coordinate of the base's action is enlarged."""
    return network.get_buffer("gain_bound") * (_GAIN_PACE * network.head.get_parameter("gain")).tanh()


def shares(network: ActorNetwork, features: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """The correction as a share of the bounds, and what it would be without the gains."""
    outputs, bounds = network.head(features), network.get_buffer("bounds")
    own = outputs.tanh()
    if not hasattr(network.head, "gain"):
        return own, own
    return (outputs + gains(network) * base / bounds.where(bounds > 0, torch.inf)).tanh(), own


def combine(network: ActorNetwork, base: Tensor, share: Tensor) -> Tensor:
    return (base + network.get_buffer("bounds") * share.clamp(-1, 1)).clamp(*network.get_buffer("limits"))


class _Queue(deque[np.ndarray]):
    """The base's actions that are still to come in an episode."""

    past: tuple[Tensor, Tensor] | None = None  # the last action, and what the corrections have added up to

    def copy(self) -> "_Queue":
        copied = _Queue(self)
        copied.past = self.past
        return copied


class ResidualAgent(OffPolicyAgent):
    """action = clip(base + bounds·share), where the network or an affine term gives the share in [-1, 1].

    Choices, bounds and the base's part of a encoded are normalised, so that each bounded range runs from -1 to 1.
    """

    algorithm = "residual"
    queues_actions = True
    noise = 0.0  # while exploring

    def __init__(self, agent_spec: AgentSpec, base: FrozenPolicy) -> None:
        action = agent_spec.conventions.action
        super().__init__(agent_spec, base, choices=action.size, outputs=action.size, base_size=action.size)
        middle, half = action.scale
        self._to_env = Conversion(tuple(range(action.size)), tuple(half.tolist()), tuple(middle.tolist()))
        self._from_env = self._to_env.inverse
        buffers = {"bounds": agent_spec.acting["bounds"], "limits": self._from_env(np.stack(action.limits))}
        if gain_bound := agent_spec.acting.get("gain_bound"):
            # Enlarging a target would move it away from an arbitrary origin.
            targets = [part.mode == "absolute" and not action.rescaled for part in action.coordinates]
            buffers["gain_bound"] = np.where(targets, 0.0, gain_bound)
            self.network.head.register_parameter("gain", nn.Parameter(torch.zeros(action.size)))
        drift_steps = map(agent_spec.acting.get, ("drift_steps", "rotation_drift_steps"))
        self.corrections = Corrections(action, agent_spec.acting["bounds"], *drift_steps)
        self._guarded = bool(agent_spec.acting.get("guarded"))  # whether a guard decides these, and so they are stored
        decided = {"bounds": buffers.pop("bounds"), "affine": np.zeros(self.corrections.size)}
        for name, values in (buffers | decided).items():
            stored = self._guarded and name in decided
            self.network.register_buffer(name, torch.tensor(values).float(), persistent=stored)
        self.network.register_buffer("enabled", torch.tensor(not self._guarded), persistent=self._guarded)
        self._ask = self.base.act  # a method, so that an agent which stands in for the base is no submodule

    @torch.no_grad()
    def look(self, observation: Observation, memories: Sequence[Memory], affine: Tensor | None = None) -> AgentInput:
        """Takes the next of the base's actions, which is asked for a chunk only when it has none left."""
        look = super().look(observation, memories)
        queues = [each.kept.setdefault(self, _Queue()) for each in memories]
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
        return replace(look, encoded=replace(look.encoded, base=base), queues=queues, affine=affine)

    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        share, _ = shares(self.network, self.network.encoder(encoded), encoded.base)
        share = share.where(self.network.get_buffer("enabled") if by_actor is None else by_actor[:, None], 0.0)
        return combine(self.network, encoded.base, share if noise is None else share + self.noise * noise)

    def execute(self, look: AgentInput, choice: Tensor) -> np.ndarray:
        base, bounds = look.encoded.base, self.network.get_buffer("bounds")
        previous, drift = self._past(look.queues)
        if self._guarded:
            affine = self.network.get_buffer("affine")[None] if look.affine is None else look.affine
            choice = choice + self.corrections.affine_term(base, previous, affine, bounds)
            choice = choice.clamp(*self.network.get_buffer("limits"))
        correction, drift = self.corrections.limited(choice - base, base, drift, bounds)
        action = choice.where(correction == choice - base, base + correction)  # adding it back would round
        for row, queue in enumerate(look.queues):
            queue.past = action[row], drift[row]
        return self._to_env(action[:, None].cpu().numpy())

    def _past(self, queues: Sequence[_Queue]) -> tuple[Tensor, Tensor]:
        rest = self.corrections.rest.to(self.device)
        actions, drifts = zip(*(each.past or (rest, torch.zeros_like(rest)) for each in queues), strict=True)
        return torch.stack(actions), torch.stack(drifts)

    @property
    def changed(self) -> bool:
        return bool((super().changed and self.network.get_buffer("enabled")) or self.network.get_buffer("affine").any())

    def chosen(self, choice: Tensor, executed: Tensor) -> Tensor:
        return self._from_env(executed[:, 0])

    @contextmanager
    def watching(self) -> Iterator[None]:
        live, self._ask = self._ask, self.base.act
        try:
            yield
        finally:
            self._ask = live

    def running_ahead(self, wrap: Callable[[Agent], Agent]) -> Agent:
        """Only the base runs ahead, since a correction answers the present observation."""
        if not self.agent_spec.senses.frozen:
            self._ask = wrap(self.base).act
        return self


class ResidualTD3(ActorCritic):
    config: ResidualConfig

    def __init__(self, config: ResidualConfig, network: ActorNetwork, seed: int) -> None:
        super().__init__(config, network, seed)
        self._free = network.get_buffer("bounds") > 0
        self._skill = torch.zeros((0, 2))  # of episodes: the mean value that the critics gave, and the success

    def follow(self, directive: Directive) -> None:
        super().follow(directive)
        self.network.get_buffer("bounds").copy_(torch.tensor(directive.bounds))

    def restart_actor(self) -> None:
        super().restart_actor()
        self._skill = self._skill[:0]

    @torch.no_grad()
    def test_critics(self, newest: Callable[[], Transitions], success: bool) -> None:
        if self.network.trained or self.config.critic_skill is None:
            return
        batch = newest().to(self.device)
        values = self.critics(self.network.encoder(batch.encoded), self.critic_action(batch.choice, batch.encoded))
        self._skill = torch.cat([self._skill, torch.tensor([[values.mean().item(), success]])])[-_SKILL_EPISODES:]

    @property
    def critic_skill(self) -> float:
        """The z-score with which the critics rate new episodes that succeed above new episodes that fail."""
        if len(self._skill) < 2:
            return 0.0
        return torch.corrcoef(self._skill.T)[0, 1].nan_to_num().item() * math.sqrt(len(self._skill) - 1)

    @property
    def actor_learns(self) -> bool:
        return super().actor_learns and not self._awaits_skill

    @property
    def _awaits_skill(self) -> bool:
        if self.config.critic_skill is None or self.network.trained:
            return False
        if self.has_demonstrations and len(self._skill) and not self._skill[:, 1].any():
            return False  # there is no success to lose, and only the actor can find the first
        return self.critic_skill < self.config.critic_skill

    def update(self, batch: Transitions, generator: torch.Generator) -> dict[str, float]:
        metrics = super().update(batch, generator)
        tested = self.config.critic_skill is not None and not self.network.trained
        return metrics | {"critic_skill": self.critic_skill} if tested else metrics

    def parts(self) -> StateDict:
        return super().parts() | {"skill": {"episodes": self._skill}}

    def load_parts(self, parts: StateDict) -> None:
        super().load_parts(parts)
        if "skill" in parts:
            self._skill = parts["skill"]["episodes"].clone()

    def critic_action(self, choice: Tensor, encoded: EncodedObservation) -> Tensor:
        """The combined action as a share of the bounds, which makes a small correction a large input."""
        return (choice - encoded.base) / self.network.get_buffer("bounds").where(self._free, 1.0)

    def next_action(self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator) -> Tensor:
        share, _ = shares(self.network, features, encoded.base)
        noise = self.normal(share.shape, generator).clamp(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
        action = combine(self.network, encoded.base, share + self.config.target_noise * noise)
        return self.critic_action(action, encoded)

    def actor_loss(
        self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        share, own = shares(self.network, features, encoded.base)
        values = self.critics(features, self.critic_action(combine(self.network, encoded.base, share), encoded))
        metrics = {"correction": share[:, self._free].square().mean().sqrt().item()}
        if self.config.gain_bound:
            metrics["gain"] = gains(self.network)[self._free].mean().item()
        penalty = self.config.penalty * _PENALTY_GROWTH**self.returns
        return penalty * own[:, self._free].square().mean() - values.mean(), metrics


def start(config: ResidualConfig, setup: Setup) -> OffPolicy:
    bounds, base = bounds_for(config, setup.spec), load_base(setup)
    cheap = isinstance(base.agent, SampledPolicy) and sum(map(torch.numel, base.agent.parameters())) < _CHEAP_PARAMETERS
    acting = {key: getattr(config, key) for key in ("gain_bound", "drift_steps", "rotation_drift_steps")}
    acting["guarded"] = config.base_episodes > 0
    agent = new_agent(ResidualAgent, config, setup, base, frozen=cheap, bounds=bounds, **acting)
    assert isinstance(agent, ResidualAgent)
    agent.noise, guard, remark = config.noise, None, f"Corrections stay within ±{bounds}"
    if config.base_episodes:
        guard = ResidualGuard(agent.network, config, setup.spec, agent.corrections, setup.validates)
        if config.bounds is None and None in (config.bound, config.rotation_bound):
            remark += f", and within the base's own motion in its first {config.base_episodes} episodes"
    loop = new_loop(agent, ResidualTD3(config, agent.network, setup.seed), setup, f"{remark}.", guard)
    loop.deploys_only_gains = guard is not None and not setup.validates
    return loop
