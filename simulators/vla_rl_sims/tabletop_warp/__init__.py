"""`sim=tabletop_warp`: the tabletop on MuJoCo Warp. Importing this package imports neither Warp nor MuJoCo."""

from vla_rl_sims.tabletop_warp.config import TabletopWarpConfig, unavailable

__all__ = ["TabletopWarpConfig", "unavailable"]
