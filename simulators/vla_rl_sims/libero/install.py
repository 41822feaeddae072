"""Finds the installed packages without importing them, since importing LIBERO has side effects."""

import importlib.util
from pathlib import Path

from vla_rl.contracts.errors import require_extra


def package_folder(name: str) -> Path | None:
    """Where the top-level package `name` is installed, if it is."""
    spec = importlib.util.find_spec(name)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]) if folders else None


def libero_folder() -> Path:
    """The folder with LIBERO's task definitions and start states."""
    require_extra("libero", "sim=libero", "libero")  # the pins pass where only the package's metadata is left
    folder = package_folder("libero")
    assert folder is not None
    return folder / "libero"
