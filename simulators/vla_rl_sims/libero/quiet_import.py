"""Imports LIBERO with no prompt, no log, and no write to ~/.libero or to an installed package."""

import contextlib
import functools
import json
import os
import sys
import tempfile
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vla_rl_sims.libero.install import cache_folder, libero_folder
from vla_rl_sims.libero.opengl import backend_variables


@functools.cache
def import_quietly(backend: str) -> Any:
    """The module `libero.libero.envs`."""
    import numba

    # Without this module, robosuite prints three warnings and opens a log in /tmp that all users share.
    sys.modules.setdefault("robosuite.macros_private", types.ModuleType("robosuite.macros_private"))
    variables = {
        **backend_variables(backend),
        "LIBERO_CONFIG_PATH": _settings_folder().name,
        "CUDA_VISIBLE_DEVICES": "",  # robosuite insists that EGL and CUDA number devices alike; they do not
    }
    numba_settings = vars(numba.config)
    numba_cache = numba_settings["CACHE_DIR"]
    numba_settings["CACHE_DIR"] = numba_cache or str(cache_folder() / "numba")  # not inside robosuite
    try:
        with _environment(variables), warnings.catch_warnings(action="ignore"):
            from libero.libero import envs
    finally:
        numba_settings["CACHE_DIR"] = numba_cache
    return envs


@functools.cache
def _settings_folder() -> tempfile.TemporaryDirectory[str]:
    """Stands in for ~/.libero until the process ends. Without a settings file, LIBERO prompts on import."""
    folder = tempfile.TemporaryDirectory(prefix="vla-rl-libero-")
    root = libero_folder()
    paths = {"benchmark_root": root, "bddl_files": root / "bddl_files", "init_states": root / "init_files"}
    (Path(folder.name) / "config.yaml").write_text(json.dumps(paths, default=str))
    return folder


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
