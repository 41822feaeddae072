"""A vision-language-action policy small enough to learn on two CPU cores."""

from vla_rl_policies.mini.config import (
    MiniBlindConfig,
    MiniConfig,
    MiniDiffusionConfig,
    MiniInsertConfig,
    MiniTokenConfig,
)

__all__ = ["MiniBlindConfig", "MiniConfig", "MiniDiffusionConfig", "MiniInsertConfig", "MiniTokenConfig"]
