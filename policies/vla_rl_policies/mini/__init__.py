"""A vision-language-action policy small enough to learn on two CPU cores."""

from vla_rl_policies.mini.config import MiniConfig, MiniDiffusionConfig, MiniTokenConfig

__all__ = ["MiniConfig", "MiniDiffusionConfig", "MiniTokenConfig"]
