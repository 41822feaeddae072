"""What this process may use of its machine. It does not depend on what else is running."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Those that it may run on, or fewer under a CPU quota, as containers set them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(max(math.floor(quota), 1) for quota in _cpu_quotas(root))])


def host_memory(root: Path = _ROOT) -> int:
    """Bytes."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits(root)])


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
