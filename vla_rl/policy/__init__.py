"""What a policy offers the trainer."""

from vla_rl.policy.agent import Agent, Memory, Overlap
from vla_rl.policy.base import Policy
from vla_rl.policy.batch import Batch
from vla_rl.policy.config import Motion, PolicyConfig
from vla_rl.policy.frames import frames_on
from vla_rl.policy.heads import DiffusionPolicy, FlowPolicy, NoiseSchedule, RegressionPolicy, TokenPolicy

__all__ = [
    "Agent",
    "Batch",
    "DiffusionPolicy",
    "FlowPolicy",
    "Memory",
    "Motion",
    "NoiseSchedule",
    "Overlap",
    "Policy",
    "PolicyConfig",
    "RegressionPolicy",
    "TokenPolicy",
    "frames_on",
]
