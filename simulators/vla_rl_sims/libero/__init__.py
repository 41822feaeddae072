"""`sim=libero`: the 130 LIBERO tasks. Importing this package imports neither LIBERO nor MuJoCo."""

from vla_rl_sims.libero.config import LiberoConfig, unavailable

__all__ = ["LiberoConfig", "unavailable"]
