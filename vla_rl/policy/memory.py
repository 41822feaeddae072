"""How much memory a device has, how many samples go through it at once, and refusing weights that do not fit."""

import torch
from torch import nn

from vla_rl.contracts import InputError, machine

GIB = 2**30

_FILLS_A_GPU = 32  # samples of a large model. More gain little, so they get a smaller share of the memory.
_CPU_PASS = GIB  # a CPU gains nothing from a larger pass


def total_memory(device: torch.device) -> int:
    """Return the device's total bytes. Free memory is not used, so that plans do not depend on other programs."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return machine.host_memory()


def pass_size(room: float, each: float, on_gpu: bool) -> int:
    """Return how many samples of `each` bytes go in one pass: a power of two that leaves part of `room` free."""
    each = max(each, 1)
    count = min(room / 3, _CPU_PASS) / each
    if on_gpu:
        count = max(min(0.8 * room / each, _FILLS_A_GPU), room / 3 / each)
    return 1 << (max(int(count), 1).bit_length() - 1)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def require_room(model: nn.Module, device: torch.device) -> None:
    """Refuse weights that exceed the memory of `device`. `model` is on the meta device, in its final dtypes."""
    needed, total = weight_bytes(model), total_memory(device)
    if needed > total:
        raise InputError(
            f"The weights take {needed / GIB:.1f} GiB, and {device} has {total / GIB:.1f} GiB. Trained weights "
            "are float32, so train fewer with policy.train=, set policy.precision=bfloat16, or use a larger device."
        )
