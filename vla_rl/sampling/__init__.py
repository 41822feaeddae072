"""Samplers, which turn the output of a policy's head into actions and their likelihood.

An algorithm calls `Sampler.explore` while it collects, and `Sampler.score` while it updates. `deploy` gives the agent
that is evaluated.
"""

from vla_rl.sampling.base import Sample, Sampler, SamplerConfig, Scores
from vla_rl.sampling.deployment import SampledPolicy, deploy
from vla_rl.sampling.diffusion import DiffusionSamplerConfig
from vla_rl.sampling.flow import FlowNoiseConfig, FlowSDEConfig
from vla_rl.sampling.gaussian import GaussianConfig
from vla_rl.sampling.tokens import TokensConfig

# Stored settings name the configs through this package, so their names stay wherever the code moves.
__all__ = [
    "DiffusionSamplerConfig",
    "FlowNoiseConfig",
    "FlowSDEConfig",
    "GaussianConfig",
    "Sample",
    "SampledPolicy",
    "Sampler",
    "SamplerConfig",
    "Scores",
    "TokensConfig",
    "deploy",
]
