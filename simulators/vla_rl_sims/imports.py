"""Imports that can fail through the user's installation, with errors that say how to repair it."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from vla_rl.contracts import InputError, require
from vla_rl.envs import installed_version


def import_named(module: str, value: str, key: str = "sim.suite") -> ModuleType:
    """Import the user's `module`, which the setting `key=value` names, as in `sim.suite=module:name`."""
    require(all(part.isidentifier() for part in module.split(".")), key, value, "MODULE:NAME, without a path")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{key}={value} needs the module {module}, which cannot be imported under {sys.executable}: {error}. "
            "Install what is missing there, put its folder on PYTHONPATH, or name another Python with sim.python=PATH."
        ) from error


def refuse_mixed_mujoco() -> None:
    """Refuse an installation in which two distributions have both written the folder `mujoco`.

    Installers allow that silently. Call this before importing MuJoCo: a mixed folder may crash, or run another version
    than it claims.
    """
    ours, core = installed_version("mujoco"), installed_version("mujoco-core")
    if ours is not None and core is not None and ours != core:
        raise InputError(
            f"mujoco {ours} and mujoco-core {core}, which MuJoCo Warp brings, have overwritten each other under "
            f"{sys.executable}. Run `pip uninstall mujoco mujoco-core mujoco-warp`, then `pip install "
            f"mujoco=={ours}`. `vla-rl setup sim=tabletop_warp` gives MuJoCo Warp an environment of its own."
        )
