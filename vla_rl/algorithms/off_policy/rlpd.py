"""RLPD (Ball et al., 2023) as in SERL (Luo et al., 2024): soft actor-critic from pixels, with demonstrations."""

import numpy as np
from torch import Tensor

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import Blueprint, Look
from vla_rl.algorithms.off_policy.base import Base
from vla_rl.algorithms.off_policy.beginning import load_base, new_agent
from vla_rl.algorithms.off_policy.config import RLPDConfig
from vla_rl.algorithms.off_policy.loop import OffPolicy
from vla_rl.algorithms.off_policy.soft import SoftAgent, SoftLearner
from vla_rl.contracts.errors import require


class Standalone(SoftAgent):
    """It chooses the whole action. A base, if there is one, only sees for it."""

    algorithm = "rlpd"

    def __init__(self, blueprint: Blueprint, base: Base | None) -> None:
        size = blueprint.conventions.action.size
        super().__init__(blueprint, base, choices=size, outputs=2 * size)
        if base is not None:
            self.label = f"rlpd on the features of {self.base.label}"

    def execute(self, look: Look, choice: Tensor) -> np.ndarray:
        return choice[:, None].cpu().numpy()


def start(config: RLPDConfig, setup: Setup) -> OffPolicy:
    require(setup.data is not None, "data.path", None, "demonstrations for algo=rlpd, such as `collect` records")
    if not (frozen := config.encoder == "frozen"):
        expected = "null, since algo=rlpd starts from nothing. algo.encoder=frozen would use that policy's features"
        require(setup.policy.path is None, "policy.path", setup.policy.path, expected)
    agent = new_agent(Standalone, config, setup, load_base(setup) if frozen else None, frozen)
    return OffPolicy(agent, SoftLearner(config, agent, setup.seed), setup, "")
