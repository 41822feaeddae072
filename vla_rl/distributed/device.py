"""Choosing the device on which the policy runs, and setting this process up for it."""

import logging
import re
import warnings

import torch

from vla_rl.contracts import InputError, require
from vla_rl.contracts.machine import set_policy_gpu
from vla_rl.distributed.config import launched
from vla_rl.distributed.threads import fit_threads

ADVICE = (
    "Check `nvidia-smi`. Update the NVIDIA driver, or install a build of torch that suits the driver and the GPU, as "
    "docs/guides/gpu.md shows."
)


_taken: dict[int, int] = {}  # by GPU


def taken_by_others(device: torch.device) -> int:
    """Bytes that other programs held when `use_gpu` was called, and so before any simulator of ours started."""
    return _taken.get(torch.cuda.current_device() if device.index is None else device.index, 0)


def cuda_fault() -> str | None:
    """Why CUDA does not start although there is a GPU. None if it starts, or if there is none."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        # The count comes from NVML, which answers under any driver.
        if torch.cuda.is_available() or not torch.cuda.device_count():
            return None
    reason = f" ({str(said[0].message).split('. ')[0]})" if said else ""
    return f"There is a GPU, but torch {torch.__version__} cannot start CUDA {torch.version.cuda} on it{reason}."


def use_gpu(device: torch.device) -> None:
    """Refuse a GPU that cannot compute. Otherwise make it the current one, for simulators too, and turn TF32 on."""
    if fault := cuda_fault():
        raise InputError(f"{fault} {ADVICE} Or set device=cpu.")
    try:
        if device.index is not None:
            torch.cuda.set_device(device)
        torch.ones(1, device=device).add(1).item()  # fails where torch has no kernels for this GPU
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"{device} cannot compute: {cause}. {ADVICE} Or set device=cpu.") from error
    set_policy_gpu(torch.cuda.current_device())
    free, total = torch.cuda.mem_get_info()
    _taken[torch.cuda.current_device()] = max(total - free - torch.cuda.memory_reserved(), 0)
    # Not `fp32_precision`: torch 2.7 lacks it, and once it is set, code that reads these flags raises.
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True


def choose_device(name: str) -> torch.device:
    """Return the device that `name` means, and set this process up for it. Call it before describing a simulator."""
    device = _auto() if name == "auto" else _named(name)
    set_up(device)
    return device


def set_up(device: torch.device, sharers: int | None = None) -> None:
    """Set up a process that will hold a policy on `device`, as `sharers` on its node do. See `fit_threads`."""
    if device.type == "cuda":
        use_gpu(device)
    else:
        set_policy_gpu(0)
    fit_threads(device, sharers)


def _auto() -> torch.device:
    """Return CUDA if it works. Several ranks beside GPUs are never meant for the CPU, so `use_gpu` refuses them."""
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
