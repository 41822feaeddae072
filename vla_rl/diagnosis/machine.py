"""Checks of the installed packages and of the devices."""

import platform
import shutil
import sys
from collections.abc import Iterable
from importlib import metadata

import torch
from packaging.requirements import Requirement

from vla_rl.contracts.machine import usable_cores
from vla_rl.contracts.side_environment import installed_version
from vla_rl.diagnosis.findings import Finding
from vla_rl.distributed.cuda import ADVICE, cuda_fault
from vla_rl.policy.room import GIB, total_memory

_POLICY_EXTRAS = ("lerobot", "openvla")  # a simulator checks its own pins, under its own Python


def check_install(requirements: Iterable[str] | None = None) -> Finding:
    """Against vla-rl's own declared `requirements`. An extra counts only where it is installed."""
    try:
        declared = [Requirement(text) for text in requirements or metadata.requires("vla-rl") or ()]
    except metadata.PackageNotFoundError:
        return Finding("install", "unknown", "vla-rl runs from a checkout without being installed.", "Run `make`.")
    core = [each for each in declared if each.marker is None]
    if unmet := _unmet(core):
        fix = "In the checkout, run `make install`, or `pip install .` for your own environment."
        return Finding("install", "fault", f"vla-rl needs {unmet} under {sys.executable}.", fix)
    for extra in _POLICY_EXTRAS:
        own = [each for each in declared if each.marker and each.marker.evaluate({"extra": extra})]
        if unmet := _unmet(each for each in own if installed_version(each.name)):
            fix = f"To use its policies, run `pip install '.[{extra}]'` in the checkout."
            return Finding("install", "warning", f"The '{extra}' extra needs {unmet}.", fix)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return Finding("install", "ok", f"{versions}, and all {len(core)} requirements are met.")


def check_device(wanted: str, device: torch.device) -> Finding:
    host = f"{usable_cores()} cores and {total_memory(torch.device('cpu')) / GIB:.0f} GiB"
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        text = f"{torch.cuda.get_device_name(device)} has {free / GIB:.0f} of {total / GIB:.0f} GiB free, with {host}."
        if free < 0.75 * total:  # the memory plan counts on all of it
            return Finding("devices", "warning", text, "Stop the other programs on it, or choose device=cuda:N.")
        return Finding("devices", "ok", text)
    if wanted == "auto" and shutil.which("nvidia-smi"):
        text = cuda_fault() or "An NVIDIA driver is installed, but PyTorch sees no GPU."
        return Finding("devices", "warning", text, f"Check CUDA_VISIBLE_DEVICES. {ADVICE}")
    return Finding("devices", "ok", f"The policy runs on the CPU, with {host}.")


def _unmet(requirements: Iterable[Requirement]) -> str:
    found = ((each, installed_version(each.name)) for each in requirements)
    return ", ".join(
        f"{each.name}{each.specifier} (found {version or 'none'})"
        for each, version in found
        if version is None or not each.specifier.contains(version, prereleases=True)
    )
