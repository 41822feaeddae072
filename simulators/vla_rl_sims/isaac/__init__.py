"""`sim=isaac`: tasks of Isaac Lab, and of Isaac Gym. Importing this package imports neither, nor torch."""

from vla_rl_sims.isaac.config import IsaacConfig, unavailable

__all__ = ["IsaacConfig", "unavailable"]
