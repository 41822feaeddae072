"""π0 and π0.5, on LeRobot's modules and processors. LeRobot is imported only when a model is built."""

from vla_rl_policies.pi0.config import Pi0Config, Pi0TinyConfig, Pi05Config, Pi05TinyConfig

__all__ = ["Pi0Config", "Pi0TinyConfig", "Pi05Config", "Pi05TinyConfig"]
