"""Advantages and losses as plain functions, and one module per algorithm."""

from vla_rl.algorithms.grpo import GRPOConfig
from vla_rl.algorithms.off_policy.config import DSRLConfig, ResidualConfig, RLPDConfig
from vla_rl.algorithms.off_policy.loader import OffPolicyResultConfig
from vla_rl.algorithms.ppo_config import DPPOConfig, PPOConfig

# Stored configs name these classes through this package, so the names stay wherever the code moves.
__all__ = [
    "DPPOConfig",
    "DSRLConfig",
    "GRPOConfig",
    "OffPolicyResultConfig",
    "PPOConfig",
    "RLPDConfig",
    "ResidualConfig",
]
