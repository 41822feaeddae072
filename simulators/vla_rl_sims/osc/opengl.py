"""Chooses between EGL and OSMesa by drawing a trial frame with each."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from vla_rl.contracts import InputError, require

HARDWARE = "hardware"
_NAMES = {"egl": "EGL", "osmesa": "OSMesa"}  # in order of preference: only EGL can use a GPU
_APT_PACKAGES = {"egl": "libegl1 libgl1 libgl1-mesa-dri", "osmesa": "libosmesa6"}
_SOFTWARE_DEVICES = ("llvmpipe", "softpipe", "swrast", "software")
_TRIAL_TIMEOUT_S = 60


@dataclass(frozen=True)
class OpenGL:
    backend: str  # a value of MUJOCO_GL
    device: str  # as the driver names it
    number: str = ""  # EGL's, where it was chosen to be the GPU of the policy

    def variables(self) -> dict[str, str]:
        return backend_variables(self.backend) | ({"MUJOCO_EGL_DEVICE_ID": self.number} if self.number else {})

    @property
    def software(self) -> bool:
        return any(word in self.device.lower() for word in _SOFTWARE_DEVICES)

    def __str__(self) -> str:
        return f"{_NAMES[self.backend]}, {'software' if self.software else HARDWARE}: {self.device}"


def requested_backend() -> str | None:
    """The back end that MUJOCO_GL names, if it is set."""
    backend = os.environ.get("MUJOCO_GL", "").strip().lower()
    require(backend in ("", *_NAMES), "MUJOCO_GL", backend, "egl, osmesa or unset for sim.renderer=opengl")
    return backend or None


def backend_variables(backend: str) -> dict[str, str]:
    """The environment under which MuJoCo, robosuite and PyOpenGL all load `backend`."""
    return {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}


def working_opengl() -> OpenGL:
    """The requested back end, or else the first that draws. A requested one is never replaced."""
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


@functools.cache
def _trial(backend: str) -> OpenGL | str:
    """The working back end, or why it does not work."""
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
