"""`sim=robosuite`: Lift, Can and Square. Importing this package imports neither robosuite nor MuJoCo."""

from vla_rl_sims.robosuite.config import RobosuiteConfig

__all__ = ["RobosuiteConfig"]
