"""Imports robosuite with no log, no write to an installed package and, unless it is asked for, no OpenGL."""

import contextlib
import importlib.util
import os
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from typing import Any
from unittest import mock

from vla_rl.envs import cache_folder
from vla_rl_sims.osc.opengl import backend_variables


def import_robosuite(backend: str | None) -> Any:
    """The module `robosuite`. The first call comes before any import of MuJoCo, which loads `backend`."""
    if "robosuite" not in sys.modules:
        # Without this module, robosuite prints three warnings and opens a log in /tmp that all users share.
        sys.modules.setdefault("robosuite.macros_private", types.ModuleType("robosuite.macros_private"))
        macros = _load_macros()
        macros.MUJOCO_GPU_RENDERING = False  # otherwise the import overrules MUJOCO_GL and loads EGL
        variables = backend_variables(backend) if backend else {"MUJOCO_GL": "disable"}
        # robosuite also insists that EGL and CUDA number devices alike; they do not.
        with quietly({**variables, "CUDA_VISIBLE_DEVICES": ""}), _without_opencv():
            vars(importlib.import_module("robosuite"))["macros"] = macros
    return sys.modules["robosuite"]


@contextlib.contextmanager
def quietly(variables: Mapping[str, str]) -> Iterator[None]:
    """For imports: sets environment variables, hides warnings and keeps Numba's cache out of the packages."""
    import numba

    numba_cache = vars(numba.config)["CACHE_DIR"] or str(cache_folder() / "numba")
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(numba.config, "CACHE_DIR", numba_cache),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _load_macros() -> Any:
    """robosuite's settings, ahead of the package that reads them as it is imported."""
    package = importlib.util.find_spec("robosuite")
    spec = package and PathFinder.find_spec("robosuite.macros", package.submodule_search_locations)
    assert spec and spec.loader, "the pins are checked first"
    macros = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(macros)
    return macros


@contextlib.contextmanager
def _without_opencv() -> Iterator[None]:
    """OpenCV links to libGL, and robosuite uses it only for its window, which then loads it on first use."""
    if "cv2" in sys.modules and sys.modules["cv2"] is not None:
        yield
        return
    deferred = sys.modules["cv2"] = types.ModuleType("cv2")
    try:
        yield
    finally:
        del sys.modules["cv2"]
        vars(deferred)["__getattr__"] = lambda name: getattr(importlib.import_module("cv2"), name)
