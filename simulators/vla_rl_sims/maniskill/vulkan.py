"""Finds a Vulkan driver that SAPIEN can use, and installs conda-forge's software driver, lavapipe, if none works."""

from __future__ import annotations

import functools
import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vla_rl.contracts import InputError, RunError
from vla_rl.envs import cache_folder

_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # loaders before 1.3.207 know only the second
_TRIAL_TIMEOUT_S = 120

LAVAPIPE = "mesa-lavapipe=26.2.3"
_INSTALLERS = ("micromamba", "mamba", "conda")


@dataclass(frozen=True)
class Vulkan:
    name: str  # of the device, as the driver gives it
    variables: dict[str, str]  # the environment variables that select its driver

    @property
    def software(self) -> bool:
        return "llvmpipe" in self.name.lower() or "swiftshader" in self.name.lower()


def requested_drivers() -> dict[str, str]:
    """Return the environment variables with which the user has named a driver."""
    return {name: os.environ[name] for name in _DRIVER_VARIABLES if os.environ.get(name)}


def working_vulkan(python: str, device: str) -> Vulkan:
    """Return the first driver that opens `device` under `python`, or refuse.

    A requested driver is the only one tried. Otherwise the system's comes first, and on the CPU then our lavapipe.
    """
    requested = requested_drivers()
    named = " ".join(f"{name}={value}" for name, value in requested.items())
    candidates = {named or "the system's drivers": requested}
    if not requested and device == "cpu" and (manifest := lavapipe_manifest()):
        candidates[f"lavapipe in {lavapipe_folder()}"] = {"VK_ICD_FILENAMES": str(manifest)}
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
    """Open the device in another process. Returns whether that worked, and the device's name or the error."""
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


def lavapipe_folder() -> Path:
    return cache_folder() / "lavapipe"


def lavapipe_manifest() -> Path | None:
    """Return lavapipe's file for VK_ICD_FILENAMES, or None if it is not installed."""
    whole = _receipt().is_file() and _receipt().read_text(encoding="utf-8") == LAVAPIPE
    return next(lavapipe_folder().glob("share/vulkan/icd.d/lvp_icd*.json"), None) if whole else None


def install_lavapipe(say: Callable[[str], None]) -> None:
    from filelock import FileLock

    installer = next(filter(None, map(shutil.which, _INSTALLERS)), None)
    if installer is None:
        raise InputError(
            f"No Vulkan device works, and installing conda-forge's {LAVAPIPE} needs micromamba, mamba or conda on "
            "PATH. Install one of them, or name another driver's manifest in VK_ICD_FILENAMES."
        )
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(lavapipe_folder().with_suffix(".lock")):
        if lavapipe_manifest() is not None:
            return
        say(f"Installing conda-forge's {LAVAPIPE} in {lavapipe_folder()}")
        shutil.rmtree(lavapipe_folder(), ignore_errors=True)  # an interrupted or outdated install
        command = [
            installer,
            "create",
            "-y",
            "-q",
            "-p",
            str(lavapipe_folder()),
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        done = subprocess.run([*command, LAVAPIPE], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RunError(
                f"{installer} could not install {LAVAPIPE}:\n{(done.stderr or done.stdout).strip()}\nRun this again, "
                "or install it yourself and name its share/vulkan/icd.d/lvp_icd*.json in VK_ICD_FILENAMES."
            )
        _receipt().write_text(LAVAPIPE, encoding="utf-8")


def _receipt() -> Path:
    """Return the file that is written last, so that an interrupted install does not count."""
    return lavapipe_folder() / "package.txt"
