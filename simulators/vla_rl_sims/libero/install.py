"""Finds the installed packages without importing them, since importing LIBERO has side effects."""

import importlib.util
from pathlib import Path


def package_folder(name: str) -> Path | None:
    """Where the top-level package `name` is installed, if it is."""
    spec = importlib.util.find_spec(name)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]) if folders else None


def libero_folder() -> Path:
    """The folder with LIBERO's task definitions and start states."""
    folder = package_folder("libero")
    assert folder is not None, "the pins are checked first"
    return folder / "libero"
