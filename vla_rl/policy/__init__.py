"""What a policy offers the trainer."""

from vla_rl.policy.base import FlowPolicy, Policy
from vla_rl.policy.batch import Batch
from vla_rl.policy.config import PolicyConfig

__all__ = ["Batch", "FlowPolicy", "Policy", "PolicyConfig"]
