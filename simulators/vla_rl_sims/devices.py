"""The device that `sim.device` names, and the memory that a batched simulator takes."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vla_rl.contracts import EnvSpec, Footprint, InputError, policy_gpu, require

MIB, GIB = 2**20, 2**30
_CONTEXT_BYTES = GIB // 2  # of CUDA, in each worker


@dataclass(frozen=True)
class BatchMemory:
    """An estimate of the bytes that one batch takes."""

    process: int  # of the host's memory, wherever it runs
    fixed: int  # of its GPU, however many slots it has
    per_slot: int
    per_pixel: int  # of every slot's cameras

    def footprint(self, device: str, on_gpu: bool, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        """Return the memory of all `slots`. `device` is `sim.device`; only the policy's own GPU is counted."""
        pixels, batches = sum(height * width for height, width in spec.cameras.values()), max(workers, 1)
        host, scenes = batches * self.process, slots * (self.per_slot + pixels * self.per_pixel)
        if not on_gpu:
            return Footprint(host_bytes=host + scenes)
        shared = int(device.partition(":")[2] or policy_gpu()) == policy_gpu()
        return Footprint(host, batches * self.fixed + workers * _CONTEXT_BYTES + scenes if shared else 0)


def check_device(name: str) -> None:
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", name) is not None, "sim.device", name, "auto, cpu, cuda or cuda:N")


def choose_device(name: str, count: int, library: str, cuda: str, current: int = 0) -> str:
    """Return "cpu" or "cuda:N" for the setting `name`, or refuse a GPU that is missing.

    `library`, built for that version of `cuda`, finds `count` GPUs. A setting without a number means the policy's GPU,
    or else the library's `current` one.
    """
    if name == "cpu" or (name == "auto" and not count):
        return "cpu"
    index = int(name.partition(":")[2] or policy_gpu() or current)
    if index >= count:
        raise InputError(
            f"sim.device is {name}, but {library} finds {count} CUDA devices under {sys.executable}. It needs an "
            f"NVIDIA driver for CUDA {cuda}: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or set sim.device=cpu."
        )
    return f"cuda:{index}"


def torch_device(name: str) -> str:
    """Return "cpu" or "cuda:N" for the setting `name`, in a simulator that runs on torch."""
    if name == "cpu":
        return name
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cuda = torch.version.cuda or "and a torch that is built for it"
    return choose_device(name, count, "torch", cuda, torch.cuda.current_device() if count else 0)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off the TF32 that the trainer may have allowed: it rounds a product of poses to about a millimetre."""
    import torch

    matmul = torch.backends.cuda.matmul
    allowed, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32 = allowed
