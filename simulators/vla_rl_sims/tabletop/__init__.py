"""The embedded simulator: a Panda at a table, in MuJoCo, with no download and no OpenGL."""

from vla_rl_sims.tabletop.config import TabletopConfig

__all__ = ["TabletopConfig"]
