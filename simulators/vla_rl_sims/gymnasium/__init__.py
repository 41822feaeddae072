"""`sim=gymnasium`: a user's own single or vector environment."""

from vla_rl_sims.gymnasium.config import GymnasiumConfig

__all__ = ["GymnasiumConfig"]
