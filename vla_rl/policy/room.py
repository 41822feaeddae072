"""How much memory a device has, and refusing weights that do not fit in it."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

from vla_rl.contracts import InputError

GIB = 2**30


def total_memory(device: torch.device) -> int:
    """Bytes. It does not depend on what else is running, so neither do the plans that follow from it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control groups and of their parents, as containers and Slurm set them."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for folder in (relative := Path(group.lstrip("/")), *relative.parents):
            file = root / "sys/fs/cgroup" / mount / folder / name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                yield int(text)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def require_room(model: nn.Module, device: torch.device) -> None:
    """Call it while `model` is on the meta device, with the dtypes that it will have."""
    needed, total = weight_bytes(model), total_memory(device)
    if needed > total:
        raise InputError(
            f"The weights take {needed / GIB:.1f} GiB, and {device} has {total / GIB:.1f} GiB. Trained weights "
            "are float32, so train fewer with policy.train=, set policy.precision=bfloat16, or use a larger device."
        )
