"""What every algorithm settles at its start: who does the seeing, and where the learning happens."""

from dataclasses import replace
from typing import Any

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import Blueprint, OffPolicyAgent
from vla_rl.algorithms.off_policy.base import Base
from vla_rl.algorithms.off_policy.concurrent import Concurrent
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.learner import Learner
from vla_rl.algorithms.off_policy.loop import OffPolicy
from vla_rl.algorithms.off_policy.networks import seeded
from vla_rl.algorithms.off_policy.senses import Senses, own_conventions
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require
from vla_rl.sampling.deployment import Sampled


def load_base(setup: Setup) -> Base:
    return Base.load(setup.policy, setup.sampler, setup.spec, setup.device)


def new_agent(
    kind: Any, config: OffPolicyConfig, setup: Setup, base: Base | None, frozen: bool, **acting: Any
) -> OffPolicyAgent:
    """An untrained agent of the class `kind`. `frozen` is the encoder that suits, unless `algo.encoder` names one."""
    if config.encoder == "frozen" or (config.encoder is None and frozen):
        agent = base and base.agent
        require(isinstance(agent, Sampled), "algo.encoder", "frozen", "trained, since a black box shows no features")
        assert isinstance(agent, Sampled)
        conventions = replace(agent.conventions, action=setup.spec.action)  # the base converts its own to these
        senses = Senses(True, agent.policy.feature_size)
    else:
        conventions = own_conventions(setup.spec, config.task_state)
        senses = Senses.own(setup.spec, config.image_size, config.task_state)
    with seeded(derive_seed("actor", setup.seed)):
        fresh: OffPolicyAgent = kind(Blueprint(conventions, senses, config.hidden, acting), base)
    fresh.network.to(setup.device)
    return fresh


def new_loop(agent: OffPolicyAgent, learner: Learner, setup: Setup, remark: str) -> OffPolicy:
    return (OffPolicy if setup.halt is None else Concurrent)(agent, learner, setup, remark)
