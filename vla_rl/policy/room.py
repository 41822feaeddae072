"""How much memory a device has, and refusing weights that do not fit in it."""

from pathlib import Path

import psutil
import torch
from torch import nn

from vla_rl.contracts import InputError

GIB = 2**30
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def total_memory(device: torch.device) -> int:
    """Bytes. It does not depend on what else is running, so neither do the plans that follow from it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [text for file in _CONTAINER_LIMITS if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return min([psutil.virtual_memory().total, *map(int, limits)])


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
