"""What learning maximises: success, the environment's own numbers, or a model's."""

from vla_rl.rewards.base import RewardModel, SuccessDetector
from vla_rl.rewards.config import EnvRewardConfig, RewardConfig, RewardModelConfig, SuccessDetectorConfig

__all__ = [
    "EnvRewardConfig",
    "RewardConfig",
    "RewardModel",
    "RewardModelConfig",
    "SuccessDetector",
    "SuccessDetectorConfig",
]
