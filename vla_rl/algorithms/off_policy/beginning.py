"""Choose the encoder (frozen or trained) and the learner (in this process or in another)."""

import logging
from dataclasses import replace
from typing import Any

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import (
    CONTACT_SCALES,
    AgentSpec,
    FrozenPolicy,
    InputSpec,
    OffPolicyAgent,
    least_scales,
    own_conventions,
    seeded,
)
from vla_rl.algorithms.off_policy.algorithm import OffPolicy
from vla_rl.algorithms.off_policy.concurrent import Concurrent
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.guard import Guard
from vla_rl.algorithms.off_policy.learner import ActorCritic
from vla_rl.contracts import EnvSpec, derive_seed, require
from vla_rl.data.reading import read_demonstrations
from vla_rl.sampling.deployment import SampledPolicy


def load_base(setup: Setup) -> FrozenPolicy:
    return FrozenPolicy.load(setup.policy, setup.sampler, setup.spec, setup.device)


def new_agent(
    kind: Any, config: OffPolicyConfig, setup: Setup, base: FrozenPolicy | None, frozen: bool, **acting: Any
) -> OffPolicyAgent:
    """An untrained agent of the class `kind`. `frozen` is the encoder that suits, unless `algo.encoder` names one."""
    if config.encoder == "frozen" or (config.encoder is None and frozen):
        agent = base and base.agent
        require(
            isinstance(agent, SampledPolicy), "algo.encoder", "frozen", "trained, since a black box shows no features"
        )
        assert isinstance(agent, SampledPolicy)
        conventions = replace(agent.conventions, action=setup.spec.action)  # the base converts its own to these
        senses = InputSpec(True, agent.policy.feature_size)
    else:
        spec = _spec_for_encoder(config, setup)
        conventions = own_conventions(spec, config.task_state)
        senses = InputSpec.own(spec, config.image_size, config.task_state)
    with seeded(derive_seed("actor", setup.seed)):
        fresh: OffPolicyAgent = kind(AgentSpec(conventions, senses, config.hidden, acting), base)
    if not senses.frozen:
        fresh.network.encoder.require_scales(least_scales(conventions, setup.spec))
    fresh.network.to(setup.device)
    return fresh


def new_loop(
    agent: OffPolicyAgent, learner: ActorCritic, setup: Setup, remark: str, guard: Guard | None = None
) -> OffPolicy:
    return (OffPolicy if setup.halt is None else Concurrent)(agent, learner, setup, remark, guard)


def _spec_for_encoder(config: OffPolicyConfig, setup: Setup) -> EnvSpec:
    """Resolves `algo.contact_state`. The run stores the result, since it may resume without its demonstrations."""
    spec, contact = setup.spec, CONTACT_SCALES.keys() & setup.spec.state.keys()
    if contact and config.task_state and config.contact_state is None:
        config.contact_state = setup.data is None or contact <= read_demonstrations(setup.data).spec.state.keys()
        if not config.contact_state:
            logging.getLogger("vla_rl").warning(
                "Note: The demonstrations lack some of %s, so the networks read none of them.",
                ", ".join(sorted(contact)),
            )
    if config.contact_state:
        return spec
    return replace(spec, state={name: size for name, size in spec.state.items() if name not in contact})
