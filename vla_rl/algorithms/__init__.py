"""The shipped algorithms, and the parts from which to write another."""

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig, Collected, Setup, StateDict
from vla_rl.algorithms.grpo import GRPO, GRPOConfig
from vla_rl.algorithms.losses import clipped_policy_loss, gae, group_advantages, kl_estimate, standardise
from vla_rl.algorithms.off_policy.dsrl import DSRLConfig
from vla_rl.algorithms.off_policy.loader import OffPolicyResultConfig
from vla_rl.algorithms.off_policy.ogpo import OGPOConfig
from vla_rl.algorithms.off_policy.residual import ResidualConfig
from vla_rl.algorithms.off_policy.rlpd import RLPDConfig
from vla_rl.algorithms.on_policy import LossInputs, OnPolicy, OnPolicyConfig, PolicyGradient, PolicyGradientConfig
from vla_rl.algorithms.optimizer import GuardedAdam, PolicyOptimizer
from vla_rl.algorithms.ppo import PPO, DPPOConfig, PPOConfig

# Stored settings name the config classes through this package, so those names stay wherever the code moves.
__all__ = [
    "GRPO",
    "PPO",
    "Algorithm",
    "AlgorithmConfig",
    "Collected",
    "DPPOConfig",
    "DSRLConfig",
    "GRPOConfig",
    "GuardedAdam",
    "LossInputs",
    "OGPOConfig",
    "OffPolicyResultConfig",
    "OnPolicy",
    "OnPolicyConfig",
    "PPOConfig",
    "PolicyGradient",
    "PolicyGradientConfig",
    "PolicyOptimizer",
    "RLPDConfig",
    "ResidualConfig",
    "Setup",
    "StateDict",
    "clipped_policy_loss",
    "gae",
    "group_advantages",
    "kl_estimate",
    "standardise",
]
