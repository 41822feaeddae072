"""From a model's output to actions and their likelihood."""

from vla_rl.sampling.diffusion import DiffusionSamplerConfig
from vla_rl.sampling.flow import FlowNoiseConfig, FlowSDEConfig
from vla_rl.sampling.gaussian import GaussianConfig
from vla_rl.sampling.tokens import TokensConfig

# Stored configs name these classes through this package, so the names stay wherever the code moves.
__all__ = ["DiffusionSamplerConfig", "FlowNoiseConfig", "FlowSDEConfig", "GaussianConfig", "TokensConfig"]
