"""DSRL (Wagenmaker et al., 2025): soft actor-critic on the initial noise of a frozen flow or diffusion policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, Setup
from vla_rl.algorithms.off_policy.agent import (
    DEPLOYED,
    AgentInput,
    AgentSpec,
    Circumstances,
    EncodedObservation,
    FrozenPolicy,
)
from vla_rl.algorithms.off_policy.algorithm import OffPolicy, load_base, new_agent
from vla_rl.algorithms.off_policy.guard import Guard
from vla_rl.algorithms.off_policy.sac import SACAgent, SACConfig, SoftActorCritic
from vla_rl.contracts import InputError, Observation, bounded
from vla_rl.contracts.errors import MAX_EPISODES
from vla_rl.policy import DiffusionPolicy, FlowPolicy, Memory
from vla_rl.sampling.deployment import SampledPolicy


@dataclass
class DSRLConfig(SACConfig):
    """`algo=dsrl`."""

    takes_demonstrations: ClassVar[bool] = False  # they do not say which noise would have led to them
    explores_in_chunks: ClassVar[bool] = True

    max_actions: int | None = 200_000
    episodes: int = 32
    base_episodes: int = bounded(16, ge=0, le=MAX_EPISODES)  # the fewest that measure the base; 0: it never returns
    noise_bound: float = bounded(2.0, gt=0)
    tied_noise: bool = True  # one vector serves every action of the horizon

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().migrate(stored) | {"base_episodes": 0}

    def start(self, setup: Setup) -> Algorithm:
        base = load_base(setup)
        frozen = isinstance(base.agent, SampledPolicy)
        agent = new_agent(DSRLAgent, self, setup, base, frozen, bound=self.noise_bound, tied=self.tied_noise)
        remark = f"It chooses {agent.choices} numbers of noise within ±{self.noise_bound:g}."
        guard = Guard(agent.network, self.base_episodes) if self.base_episodes else None
        return OffPolicy(
            agent, SoftActorCritic(self, agent.network, setup.seed, setup.sparse_reward), setup, remark, guard
        )


class DSRLAgent(SACAgent):
    """Its choice is the noise, as a share of the bound. Until it has learnt anything, it is its base."""

    algorithm = "dsrl"
    learns_from_people = False

    def __init__(self, agent_spec: AgentSpec, base: FrozenPolicy) -> None:
        policy = base.agent.policy if isinstance(base.agent, SampledPolicy) else None
        if not isinstance(policy, FlowPolicy | DiffusionPolicy):
            raise InputError(
                f"algo=dsrl steers the initial noise of a flow or diffusion policy, and {base.agent.label} has none "
                "to steer. Use algo=residual."
            )
        choices = policy.width * (1 if agent_spec.acting["tied"] else policy.horizon)
        super().__init__(agent_spec, base, choices, outputs=2 * choices)
        self.chunk, self._bound = policy.chunk, float(agent_spec.acting["bound"])

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        if self.network.trained:
            return super().act(observation, memories)
        self.require_fit_to_act()
        return self.conversion(self.base.act(observation, memories))

    def observe(
        self, observation: Observation, memories: Sequence[Memory], known: Circumstances = DEPLOYED
    ) -> AgentInput:
        given = super().observe(observation, memories)
        return AgentInput(given.encoded, self.open_base.look(observation)) if given.context is None else given

    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        if noise is None:
            return super().choose(encoded, noise)
        unsteered = (noise / self._bound).clamp(-1, 1)
        if not self.network.trained:
            return unsteered
        steered = super().choose(encoded, noise)
        return steered if by_actor is None else steered.where(by_actor[:, None], unsteered)

    @torch.no_grad()
    def execute(self, given: AgentInput, choice: Tensor) -> np.ndarray:
        base = self.open_base
        assert given.context is not None
        noise = self._bound * choice.view(len(choice), -1, base.policy.width).expand(-1, base.policy.horizon, -1)
        return base.executable(base.sampler.steer(given.context, noise), given.context)

    def as_choice(self, choice: Tensor, executed: Tensor) -> Tensor:
        return choice
