"""Diffusion Policy, on LeRobot's modules and processors. LeRobot is imported only when a model is built."""

from vla_rl_policies.diffusion.config import DiffusionPolicyConfig, DiffusionTinyConfig

__all__ = ["DiffusionPolicyConfig", "DiffusionTinyConfig"]
