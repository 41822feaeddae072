"""The frozen policy beneath an agent: loading it, and noting how to load it again."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from vla_rl.config.arguments import TARGET, as_argument
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import EnvSpec
from vla_rl.policy import Agent, PolicyConfig
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy

BASE = "base"
"""Its folder within the agent's."""


@dataclass
class _Settings:
    policy: PolicyConfig
    sampler: SamplerConfig


@dataclass
class _Path:
    policy: PolicyConfig


@dataclass(frozen=True)
class Base:
    agent: Agent
    settings: dict[str, Any]  # what its saved folder does not say: the sampler's keys, and those of a user's class

    @classmethod
    def load(cls, policy: PolicyConfig, sampler: SamplerConfig, spec: EnvSpec, device: torch.device) -> "Base":
        settings = to_values(_Settings(policy, sampler))
        settings["policy"]["path"] = None
        if settings["policy"][TARGET].startswith(("vla_rl.", "vla_rl_policies.")):
            del settings["policy"]
        return cls(deploy(policy.load(spec, device), sampler), settings)

    @classmethod
    def reload(
        cls, folder: Path, settings: dict[str, Any], outer: PolicyConfig, spec: EnvSpec, device: torch.device
    ) -> "Base":
        """`outer` are the settings of the agent above it, which are meant for the base."""
        given = {key: value for key, value in asdict(outer).items() if value is not None and key != "path"}
        arguments = [as_argument("policy.path", folder), *(f"policy.{key}={value}" for key, value in given.items())]
        by_kind = {} if "policy" in settings else to_values(load_settings(_Path, arguments))
        stored = load_settings(_Settings, arguments, settings | by_kind)
        return cls.load(stored.policy, stored.sampler, spec, device)
