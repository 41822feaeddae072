"""The cores, memory and GPU that this process may use, whatever else is running."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_GPU_VARIABLE = "VLA_RL_GPU"  # an environment variable, so that child processes inherit it
_ROOT = Path("/")


@dataclass(frozen=True)
class Resources:
    """The share of a machine that one learner and its simulators may use."""

    cores: int
    host_bytes: int
    gpu_bytes: int = 0  # 0: it has no GPU

    @classmethod
    def here(cls, gpu: bool = True) -> Resources:
        """Return this process's share. With `gpu=False`, no GPU is counted and CUDA is not initialised."""
        learners = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's share the host, and have a GPU each
        return cls(max(usable_cores() // learners, 1), host_memory() // learners, gpu_memory() if gpu else 0)


@dataclass(frozen=True)
class Footprint:
    """The most memory that a simulator may take."""

    host_bytes: int = 0
    gpu_bytes: int = 0


def policy_gpu() -> int:
    """Return the CUDA index of the GPU that holds the policy, among the visible devices."""
    return int(os.environ.get(_GPU_VARIABLE) or 0)


def set_policy_gpu(index: int) -> None:
    if index:
        os.environ[_GPU_VARIABLE] = str(index)
    else:
        os.environ.pop(_GPU_VARIABLE, None)


def usable_cores(root: Path = _ROOT) -> int:
    """Return how many cores this process may use: those that it may run on, or fewer under a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(max(math.floor(quota), 1) for quota in _cpu_quotas(root))])


def host_memory(root: Path = _ROOT) -> int:
    """Return the bytes of memory that this process may use: the machine's, or less under a container's limit."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits(root)])


def gpu_memory() -> int:
    """Return the bytes of the policy's GPU. It is 0 without one, and in a process that has not imported PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return 0
    return torch.cuda.get_device_properties(policy_gpu()).total_memory


def memory_limits(root: Path) -> Iterator[int]:
    """Yield the limits in bytes that containers and Slurm set on this process's control groups."""
    for folder in _control_groups(root, "memory"):
        yield from _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quotas in cores. A control group without one says "max" in version 2, and -1 in version 1."""
    for folder in _control_groups(root, "cpu"):
        found = [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers(folder / name)]
        if len(found) == 2 and found[1]:
            yield found[0] / found[1]


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's groups and their parents. A container may show only the outermost."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, relative = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
