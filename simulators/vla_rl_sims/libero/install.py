"""Finds and checks the installed packages without importing them, since importing LIBERO has side effects."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

from vla_rl.contracts.errors import InputError, require_extra

PINS = {"mujoco": "3.3.2", "robosuite": "1.4.0", "hf-libero": "0.1.6"}


def check_packages() -> None:
    """Refuse a missing extra, or versions other than the ones that `library.py` is tested against."""
    require_extra("libero", "sim=libero", "libero", "robosuite", "mujoco")
    for name, pin in PINS.items():
        try:
            found = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found = "none"  # several distributions ship a module called libero
        if found != pin:
            why = " Later releases change LIBERO's pictures and start scenes." if name == "mujoco" else ""
            raise InputError(
                f"sim=libero needs {name} {pin}, but found {found}.{why} In the vla-rl checkout, run "
                f"`make install`, or `pip install {name}=={pin}` for your own environment."
            )


def package_folder(name: str) -> Path | None:
    """Where the top-level package `name` is installed, if it is."""
    spec = importlib.util.find_spec(name)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]) if folders else None


def libero_folder() -> Path:
    """The folder with LIBERO's task definitions and start states."""
    folder = package_folder("libero")
    assert folder is not None, "check_packages() comes first"
    return folder / "libero"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vla-rl"
