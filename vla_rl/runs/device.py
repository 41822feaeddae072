"""Choosing where the policy runs."""

import logging
import re

import torch

from vla_rl.contracts.errors import require
from vla_rl.contracts.gpu import set_policy_gpu
from vla_rl.distributed.config import launched
from vla_rl.distributed.cuda import ADVICE, cuda_fault, use_gpu
from vla_rl.distributed.threads import fit_threads


def choose_device(name: str) -> torch.device:
    """The device that `name` means, with this process set up for it. Call it before describing a simulator."""
    device = _auto() if name == "auto" else _named(name)
    set_up(device)
    return device


def set_up(device: torch.device, sharers: int | None = None) -> None:
    """For a process that will hold a policy on `device`, as `sharers` on its node do. See `fit_threads`."""
    if device.type == "cuda":
        use_gpu(device)
    else:
        set_policy_gpu(0)
    fit_threads(device, sharers)


def _auto() -> torch.device:
    """CUDA if it works. Several learners on a node with GPUs are never meant for its CPU, so `use_gpu` refuses them."""
    if (fault := cuda_fault()) and launched() == 1:
        logging.getLogger("vla_rl").warning("Note: %s The policy runs on the CPU. %s", fault, ADVICE)
        return torch.device("cpu")
    return torch.device("cuda" if fault or torch.cuda.is_available() else "cpu")


def _named(name: str) -> torch.device:
    require(bool(re.fullmatch(r"cpu|cuda(:(0|[1-9]\d*))?", name)), "device", name, "auto, cpu, cuda or cuda:N")
    count = torch.cuda.device_count()
    present = name == "cpu" or int(name.partition(":")[2] or 0) < count
    require(present, "device", name, f"one that exists: PyTorch sees {count} CUDA devices. Try device=auto")
    return torch.device(name)
