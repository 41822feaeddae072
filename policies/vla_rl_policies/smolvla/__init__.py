"""SmolVLA, on LeRobot's modules and processors. LeRobot is imported only when a model is built."""

from vla_rl_policies.smolvla.config import SmolVLAConfig, SmolVLATinyConfig

__all__ = ["SmolVLAConfig", "SmolVLATinyConfig"]
