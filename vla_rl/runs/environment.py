"""What a run records about the software and the machine."""

import platform
import subprocess
from collections.abc import Mapping
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from vla_rl.contracts import usable_cores
from vla_rl.storage import damaged, read_json, write_json

_PACKAGES = (
    "vla-rl",
    "torch",
    "numpy",
    "mujoco",
    "numba",
    "lerobot",
    "transformers",
    "hf-libero",
    "robosuite",
    "gymnasium",
    "mani-skill",
    "mujoco-warp",
    "isaaclab",
    "diffusers",
    "peft",
    "timm",
    "ray",
)


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def describe_environment(device: torch.device) -> dict[str, Any]:
    hardware = {
        "system": platform.platform(),
        "processor": _processor(),
        "cores": usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "device": device_name(device),
    }
    started = datetime.now().astimezone().isoformat()
    return {"started": started, "versions": installed_versions(), "commit": _commit(), "hardware": hardware}


def earlier_jobs(file: Path) -> list[Any]:
    jobs = read_json(file).get("jobs", []) if file.exists() else []
    if not isinstance(jobs, list):
        raise damaged(file, "its jobs are no list")
    return jobs


def record_job(file: Path, device: torch.device, chosen: Mapping[str, int]) -> None:
    """Add this job to the environment's `file`: a run may be resumed on another machine, with other sizes."""
    job = describe_environment(device) | {"chosen": dict(chosen)}
    write_json(file, read_json(file) | {"jobs": [*earlier_jobs(file), job]})


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def _commit() -> str | None:
    """Return the commit of the vla-rl checkout, with `-dirty` if it has changes. None for an installed wheel."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
