"""conda-forge's software Vulkan driver, kept in the cache folder."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from vla_rl.contracts import InputError, RunError
from vla_rl.envs import cache_folder

PACKAGE = "mesa-lavapipe=26.2.3"
_INSTALLERS = ("micromamba", "mamba", "conda")


def folder() -> Path:
    return cache_folder() / "lavapipe"


def manifest() -> Path | None:
    """The driver's file for VK_ICD_FILENAMES, if it is installed."""
    whole = _receipt().is_file() and _receipt().read_text(encoding="utf-8") == PACKAGE
    return next(folder().glob("share/vulkan/icd.d/lvp_icd*.json"), None) if whole else None


def install(say: Callable[[str], None]) -> None:
    from filelock import FileLock

    installer = next(filter(None, map(shutil.which, _INSTALLERS)), None)
    if installer is None:
        raise InputError(
            f"No Vulkan device works, and installing conda-forge's {PACKAGE} needs micromamba, mamba or conda on "
            "PATH. Install one of them, or name another driver's manifest in VK_ICD_FILENAMES."
        )
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(folder().with_suffix(".lock")):
        if manifest() is not None:
            return
        say(f"Installing conda-forge's {PACKAGE} in {folder()}")
        shutil.rmtree(folder(), ignore_errors=True)  # an interrupted or outdated install
        command = [installer, "create", "-y", "-q", "-p", str(folder()), "--override-channels", "-c", "conda-forge"]
        done = subprocess.run([*command, PACKAGE], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RunError(
                f"{installer} could not install {PACKAGE}:\n{(done.stderr or done.stdout).strip()}\nRun this again, "
                "or install it yourself and name its share/vulkan/icd.d/lvp_icd*.json in VK_ICD_FILENAMES."
            )
        _receipt().write_text(PACKAGE, encoding="utf-8")


def _receipt() -> Path:
    """Written last, so that an interrupted install does not count."""
    return folder() / "package.txt"
