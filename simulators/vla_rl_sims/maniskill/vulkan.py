"""Finds a Vulkan driver that SAPIEN can use, by opening a device with each."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl_sims.maniskill import lavapipe

_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # loaders before 1.3.207 know only the second
_TRIAL_TIMEOUT_S = 120


@dataclass(frozen=True)
class Vulkan:
    name: str  # of the device, as the driver gives it
    variables: dict[str, str]  # under which it is found

    @property
    def software(self) -> bool:
        return "llvmpipe" in self.name.lower() or "swiftshader" in self.name.lower()


def requested_drivers() -> dict[str, str]:
    return {name: os.environ[name] for name in _DRIVER_VARIABLES if os.environ.get(name)}


def working_vulkan(python: str, device: str) -> Vulkan:
    """The requested driver, which is never replaced. Else the system's, and then on the CPU our lavapipe."""
    requested = requested_drivers()
    named = " ".join(f"{name}={value}" for name, value in requested.items())
    candidates = {named or "the system's drivers": requested}
    if not requested and device == "cpu" and (manifest := lavapipe.manifest()):
        candidates[f"lavapipe in {lavapipe.folder()}"] = {"VK_ICD_FILENAMES": str(manifest)}
    failures = []
    for label, variables in candidates.items():
        works, answer = _trial(python, device, tuple(variables.items()))
        if works:
            return Vulkan(answer, variables)
        failures.append(f"{label}: {answer}")
    if device == "cpu":
        fix = (
            "Run `vla-rl setup sim=maniskill sim.device=cpu`, which installs a software driver; Debian 12's is too old."
        )
    else:
        fix = (
            "Install the graphics part of NVIDIA's driver (libnvidia-gl on Ubuntu), start a container with "
            "NVIDIA_DRIVER_CAPABILITIES=all, or set sim.device=cpu."
        )
    first = f"Correct or unset {' and '.join(requested)}. Without it: " if requested else ""
    raise InputError(
        f"sim=maniskill needs Vulkan, but no usable device was found for {device} ({'; '.join(failures)}). {first}{fix}"
    )


@functools.cache
def _trial(python: str, device: str, variables: tuple[tuple[str, str], ...]) -> tuple[bool, str]:
    """Whether the device opened, and the device's name or what went wrong."""
    try:
        trial = subprocess.run(
            [python, "-W", "ignore", str(Path(__file__).with_name("trial_device.py")), device],
            env={**os.environ, **dict(variables)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_TRIAL_TIMEOUT_S} s"
    if trial.returncode == 0:
        return True, trial.stdout.strip().splitlines()[-1]
    if trial.returncode < 0:
        return False, f"the driver crashed: {signal.strsignal(-trial.returncode)}"
    return False, (trial.stderr.strip().splitlines() or [f"exit status {trial.returncode}"])[-1]
