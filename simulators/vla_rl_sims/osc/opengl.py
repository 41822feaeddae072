"""Chooses an OpenGL back end by drawing a trial frame, and imports robosuite and MuJoCo with that back end or none."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest import mock

from vla_rl.contracts import InputError, require
from vla_rl.envs import cache_folder

HARDWARE = "hardware"
_NAMES = {"egl": "EGL", "osmesa": "OSMesa"}  # in order of preference: only EGL can use a GPU
_APT_PACKAGES = {"egl": "libegl1 libgl1 libgl1-mesa-dri", "osmesa": "libosmesa6"}
_SOFTWARE_DEVICES = ("llvmpipe", "softpipe", "swrast", "software")
_TRIAL_TIMEOUT_S = 60


@dataclass(frozen=True)
class OpenGL:
    backend: str  # a value of MUJOCO_GL
    device: str  # as the driver names it
    number: str = ""  # EGL's number of the policy's GPU, if that had to be chosen

    def variables(self) -> dict[str, str]:
        return backend_variables(self.backend) | ({"MUJOCO_EGL_DEVICE_ID": self.number} if self.number else {})

    @property
    def software(self) -> bool:
        return any(word in self.device.lower() for word in _SOFTWARE_DEVICES)

    def __str__(self) -> str:
        return f"{_NAMES[self.backend]}, {'software' if self.software else HARDWARE}: {self.device}"


def working_opengl() -> OpenGL:
    """Return the first back end that draws a trial frame, or refuse. If MUJOCO_GL names one, only that is tried."""
    requested = requested_backend()
    backends = [requested] if requested else list(_NAMES)
    failures = []
    for backend in backends:
        outcome = _trial(backend)
        if isinstance(outcome, OpenGL):
            return outcome
        failures.append(f"{_NAMES[backend]}: {outcome}")
    packages = " ".join(_APT_PACKAGES[backend] for backend in backends)
    otherwise = f" Or unset MUJOCO_GL={requested}, so that both back ends are tried." if requested else ""
    raise InputError(
        f"sim.renderer=opengl needs OpenGL, but no trial frame could be drawn ({'; '.join(failures)}). "
        f"On Debian or Ubuntu, run `sudo apt-get install {packages}`.{otherwise} sim.renderer=fast needs no OpenGL."
    )


def requested_backend() -> str | None:
    """Return the back end that MUJOCO_GL names, or None if it is not set."""
    backend = os.environ.get("MUJOCO_GL", "").strip().lower()
    require(backend in ("", *_NAMES), "MUJOCO_GL", backend, "egl, osmesa or unset for sim.renderer=opengl")
    return backend or None


def backend_variables(backend: str) -> dict[str, str]:
    """Return the environment variables under which MuJoCo, robosuite and PyOpenGL all load `backend`."""
    return {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}


def import_robosuite(backend: str | None) -> Any:
    """Import robosuite without its log, its warnings or any write to an installed package, and return it.

    The first call must come before any import of MuJoCo, which then loads `backend`. None loads no OpenGL.
    """
    if "robosuite" not in sys.modules:
        # Without this module, robosuite prints three warnings and opens a log in /tmp that all users share.
        sys.modules.setdefault("robosuite.macros_private", types.ModuleType("robosuite.macros_private"))
        macros = _load_macros()
        macros.MUJOCO_GPU_RENDERING = False  # otherwise the import overrules MUJOCO_GL and loads EGL
        variables = backend_variables(backend) if backend else {"MUJOCO_GL": "disable"}
        # robosuite also insists that EGL and CUDA number devices alike; they do not.
        with quiet_import({**variables, "CUDA_VISIBLE_DEVICES": ""}), _without_opencv():
            vars(importlib.import_module("robosuite"))["macros"] = macros
    return sys.modules["robosuite"]


@contextlib.contextmanager
def quiet_import(variables: Mapping[str, str]) -> Iterator[None]:
    """Around an import: set the environment `variables`, hide warnings and keep Numba's cache out of the packages."""
    import numba

    numba_cache = vars(numba.config)["CACHE_DIR"] or str(cache_folder() / "numba")
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(numba.config, "CACHE_DIR", numba_cache),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@functools.cache
def _trial(backend: str) -> OpenGL | str:
    """Draw a frame in another process. Returns the working back end, or why it does not work."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("trial_frame.py"))],
            env={**os.environ, **backend_variables(backend)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TRIAL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_TRIAL_TIMEOUT_S} s"
    if trial.returncode == 0:
        *_, number, device = trial.stdout.splitlines()
        return OpenGL(backend, device.strip(), number)
    # Destructors of half-built contexts add tracebacks of their own after the cause.
    cause = trial.stderr.split("Exception ignored")[0].strip().splitlines()
    return cause[-1] if cause else f"exit status {trial.returncode}"


def _load_macros() -> Any:
    """Load robosuite's settings module ahead of the package, which reads it while it is imported."""
    package = importlib.util.find_spec("robosuite")
    spec = package and PathFinder.find_spec("robosuite.macros", package.submodule_search_locations)
    assert spec and spec.loader, "the pins are checked first"
    macros = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(macros)
    return macros


@contextlib.contextmanager
def _without_opencv() -> Iterator[None]:
    """Defer the import of OpenCV to its first use. It links to libGL, and robosuite needs it only for its window."""
    if "cv2" in sys.modules and sys.modules["cv2"] is not None:
        yield
        return
    deferred = sys.modules["cv2"] = types.ModuleType("cv2")
    try:
        yield
    finally:
        del sys.modules["cv2"]
        vars(deferred)["__getattr__"] = lambda name: getattr(importlib.import_module("cv2"), name)
