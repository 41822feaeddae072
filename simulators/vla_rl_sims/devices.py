"""What `sim.device` may be, and the device that it means."""

from __future__ import annotations

import re
import sys

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require


def check_device(name: str) -> None:
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", name) is not None, "sim.device", name, "auto, cpu, cuda or cuda:N")


def choose_device(name: str, count: int, library: str, cuda: str, current: int = 0) -> str:
    """cpu or cuda:N, where `library`, built for that version of `cuda`, finds `count` devices."""
    if name == "cpu" or (name == "auto" and not count):
        return "cpu"
    index = int(name.partition(":")[2] or current)
    if index >= count:
        raise InputError(
            f"sim.device is {name}, but {library} finds {count} CUDA devices under {sys.executable}. It needs an "
            f"NVIDIA driver for CUDA {cuda}: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or set sim.device=cpu."
        )
    return f"cuda:{index}"


def torch_device(name: str) -> str:
    """cpu or cuda:N, for a simulator that runs on torch."""
    if name == "cpu":
        return name
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cuda = torch.version.cuda or "and a torch that is built for it"
    return choose_device(name, count, "torch", cuda, torch.cuda.current_device() if count else 0)
