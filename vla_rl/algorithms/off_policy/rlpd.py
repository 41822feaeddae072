"""RLPD (Ball et al., 2023) as in SERL (Luo et al., 2024): soft actor-critic from pixels, with demonstrations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, Setup
from vla_rl.algorithms.off_policy.agent import AgentInput, AgentSpec, FrozenPolicy
from vla_rl.algorithms.off_policy.algorithm import OffPolicy, load_base, new_agent
from vla_rl.algorithms.off_policy.sac import SACAgent, SACConfig, SoftActorCritic
from vla_rl.contracts import bounded, require
from vla_rl.policy import Agent

_SMALLEST_REACH = 0.05  # each way from the middle of what was demonstrated, as a share of half the range


@dataclass
class RLPDConfig(SACConfig):
    """`algo=rlpd`."""

    patience: int | None = None  # it starts from nothing, and learns from the demonstrations meanwhile
    warmup_actions: int = 1_000
    critic_only_updates: int = 0
    range_scale: float | None = bounded(1.25, ge=1)  # widens the demonstrated range of actions; null: all of it

    def needs_policy(self) -> bool:
        return self.encoder == "frozen"

    def start(self, setup: Setup) -> Algorithm:
        require(setup.data is not None, "data.path", None, "demonstrations for algo=rlpd, such as `collect` records")
        frozen = self.needs_policy()
        if not frozen:
            expected = "null, since algo=rlpd starts from nothing. algo.encoder=frozen would use that policy's features"
            require(setup.policy.path is None, "policy.path", setup.policy.path, expected)
        agent = new_agent(RLPDAgent, self, setup, load_base(setup) if frozen else None, frozen)
        assert isinstance(agent, RLPDAgent)
        agent.range_scale = self.range_scale
        return OffPolicy(agent, SoftActorCritic(self, agent.network, setup.seed, setup.sparse_reward), setup, "")


class RLPDAgent(SACAgent):
    """It chooses the whole action, within a range. A base policy, if there is one, only gives it features."""

    algorithm = "rlpd"
    range_scale: float | None = None

    def __init__(self, agent_spec: AgentSpec, base: FrozenPolicy | None) -> None:
        action = agent_spec.conventions.action
        super().__init__(agent_spec, base, choices=action.size, outputs=2 * action.size)
        middle, half = action.scale
        self.network.register_buffer("range", torch.tensor(np.stack([middle - half, middle + half])).float())
        if base is not None:
            self.label = f"rlpd on the features of {self.base.label}"

    def adapt_to(self, demonstrated: Tensor) -> None:
        """Exploring what no demonstration comes near, such as dropping what is held, wastes most episodes."""
        action = self.conventions.action
        if self.range_scale is None:
            expected = "a number, since the actions are unbounded and only demonstrations can say what to explore"
            require(bool(np.isfinite(action.limits).all()), "algo.range_scale", None, expected)
            return
        low, high = action.clip(demonstrated).aminmax(dim=0)
        reach = (self.range_scale * (high - low) / 2).clamp(min=_SMALLEST_REACH * low.new_tensor(action.scale[1]))
        self.network.get_buffer("range").copy_(action.clip((low + high) / 2 + torch.stack([-reach, reach])))

    def execute(self, given: AgentInput, choice: Tensor) -> np.ndarray:
        low, high = self.network.get_buffer("range")
        return low.lerp(high, (choice + 1) / 2)[:, None].cpu().numpy()

    def as_choice(self, choice: Tensor, executed: Tensor) -> Tensor:
        low, high = self.network.get_buffer("range").cpu()
        return 2 * (executed[:, 0] - low) / (high - low).clamp(min=1e-12) - 1

    def running_ahead(self, wrap: Callable[[Agent], Agent]) -> Agent:
        """Each action is chosen from the present observation."""
        return self
