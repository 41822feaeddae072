"""Making a GPU ready for the policy in this process."""

import warnings

import torch

from vla_rl.contracts import InputError
from vla_rl.contracts.gpu import set_policy_gpu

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
