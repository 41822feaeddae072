"""The cores, memory and GPU that this process may use, whatever else is running."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_VARIABLE = "VLA_RL_GPU"


def policy_gpu() -> int:
    """CUDA's number of it, among the visible devices."""
    return int(os.environ.get(_VARIABLE) or 0)


def set_policy_gpu(index: int) -> None:
    if index:
        os.environ[_VARIABLE] = str(index)
    else:
        os.environ.pop(_VARIABLE, None)


_ROOT = Path("/")


@dataclass(frozen=True)
class Resources:
    """What falls to one learner and its simulators."""

    cores: int
    host_bytes: int
    gpu_bytes: int = 0  # 0: it has no GPU

    @classmethod
    def here(cls, gpu: bool = True) -> Resources:
        """Without `gpu`, none is counted, and its driver is not started."""
        learners = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's share the host, and have a GPU each
        return cls(max(usable_cores() // learners, 1), host_memory() // learners, gpu_memory() if gpu else 0)


@dataclass(frozen=True)
class Footprint:
    """The memory that a simulator may come to take."""

    host_bytes: int = 0
    gpu_bytes: int = 0


def usable_cores(root: Path = _ROOT) -> int:
    """Those that it may run on, or fewer under a CPU quota, as containers set them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(max(math.floor(quota), 1) for quota in _cpu_quotas(root))])


def host_memory(root: Path = _ROOT) -> int:
    """Bytes."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits(root)])


def gpu_memory() -> int:
    """Bytes of the policy's GPU. 0 without one, and in a process that has not imported PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return 0
    return torch.cuda.get_device_properties(policy_gpu()).total_memory


def memory_limits(root: Path) -> Iterator[int]:
    """Those of this process's control groups and of their parents, as containers and Slurm set them."""
    for folder in _control_groups(root, "memory"):
        yield from _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores. A group without a quota says "max" in version 2, and -1 in version 1."""
    for folder in _control_groups(root, "cpu"):
        found = [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers(folder / name)]
        if len(found) == 2 and found[1]:
            yield found[0] / found[1]


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of their parents. In a container only the outermost may exist."""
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
