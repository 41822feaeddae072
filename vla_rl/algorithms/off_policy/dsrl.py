"""DSRL (Wagenmaker et al., 2025): soft actor-critic on the initial noise of a frozen flow or diffusion policy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import AgentInput, AgentSpec, EncodedObservation, FrozenPolicy
from vla_rl.algorithms.off_policy.algorithm import OffPolicy
from vla_rl.algorithms.off_policy.beginning import load_base, new_agent, new_loop
from vla_rl.algorithms.off_policy.config import DSRLConfig
from vla_rl.algorithms.off_policy.guard import Guard
from vla_rl.algorithms.off_policy.sac import SACAgent, SoftActorCritic
from vla_rl.contracts import InputError, Observation
from vla_rl.policy import DiffusionPolicy, FlowPolicy, Memory
from vla_rl.sampling.deployment import SampledPolicy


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

    def look(self, observation: Observation, memories: Sequence[Memory], affine: Tensor | None = None) -> AgentInput:
        look = super().look(observation, memories)
        return AgentInput(look.encoded, self.open_base.look(observation)) if look.context is None else look

    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        if noise is None:
            return super().choose(encoded, noise)
        unsteered = (noise / self._bound).clamp(-1, 1)
        if not self.network.trained:
            return unsteered
        steered = super().choose(encoded, noise)
        return steered if by_actor is None else steered.where(by_actor[:, None], unsteered)

    @torch.no_grad()
    def execute(self, look: AgentInput, choice: Tensor) -> np.ndarray:
        base = self.open_base
        assert look.context is not None
        noise = self._bound * choice.view(len(choice), -1, base.policy.width).expand(-1, base.policy.horizon, -1)
        return base.executable(base.sampler.steer(look.context, noise), look.context)

    def chosen(self, choice: Tensor, executed: Tensor) -> Tensor:
        return choice


def start(config: DSRLConfig, setup: Setup) -> OffPolicy:
    base = load_base(setup)
    frozen = isinstance(base.agent, SampledPolicy)
    agent = new_agent(DSRLAgent, config, setup, base, frozen, bound=config.noise_bound, tied=config.tied_noise)
    remark = f"It chooses {agent.choices} numbers of noise within ±{config.noise_bound:g}."
    guard = Guard(agent.network, config.base_episodes) if config.base_episodes else None
    return new_loop(agent, SoftActorCritic(config, agent.network, setup.seed), setup, remark, guard)
