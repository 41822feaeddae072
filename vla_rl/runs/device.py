"""Choosing where the policy runs."""

import re

import torch

from vla_rl.contracts.errors import require


def choose_device(name: str) -> torch.device:
    """`auto` is the first CUDA device if there is one."""
    count = torch.cuda.device_count()
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    require(bool(re.fullmatch(r"cpu|cuda(:\d+)?", name)), "device", name, "auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    present = device.type == "cpu" or (device.index or 0) < count
    require(present, "device", name, f"one that exists: PyTorch sees {count} CUDA devices. Try device=auto")
    return device
