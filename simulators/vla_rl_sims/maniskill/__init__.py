"""ManiSkill 3: batched on a GPU, or scene by scene in workers."""

from vla_rl_sims.maniskill.config import ManiSkillConfig, unavailable

__all__ = ["ManiSkillConfig", "unavailable"]
