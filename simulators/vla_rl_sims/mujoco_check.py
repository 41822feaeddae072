"""Two distributions ship the folder `mujoco`, and installers let one overwrite the other without a word."""

import sys

from vla_rl.contracts import InputError
from vla_rl.envs import installed_version


def refuse_mixed_mujoco() -> None:
    """Call this before importing MuJoCo: a mixed folder may crash, or run another version than it claims."""
    ours, core = installed_version("mujoco"), installed_version("mujoco-core")
    if ours is not None and core is not None and ours != core:
        raise InputError(
            f"mujoco {ours} and mujoco-core {core}, which MuJoCo Warp brings, have overwritten each other under "
            f"{sys.executable}. Run `pip uninstall mujoco mujoco-core mujoco-warp`, then `pip install "
            f"mujoco=={ours}`. `vla-rl setup sim=tabletop_warp` gives MuJoCo Warp an environment of its own."
        )
