"""Forming a team's process group."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require
from vla_rl.distributed.config import RuntimeConfig
from vla_rl.distributed.team import Team


@contextmanager
def joined(
    runtime: RuntimeConfig, device: torch.device, rank: int, size: int, store: dist.Store | None = None
) -> Iterator[Team]:
    """Without a `store`, torchrun's variables say where to meet. A group that the caller formed is used, and kept."""
    if size == 1:
        yield Team(offload=runtime.offload)
        return
    team, formed = Team(rank, size), dist.is_initialized()
    with team.talking():
        if not formed:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            timeout = timedelta(seconds=runtime.timeout_s)
            dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    try:
        on_node = team.gather(socket.gethostname()).count(socket.gethostname())
        yield Team(rank, size, on_node, runtime.parallel == "fsdp", runtime.offload)
    finally:
        if not formed:
            dist.destroy_process_group()


def take_own_gpu(device: str) -> None:
    """Under torchrun, hide all GPUs but one, so that this learner's simulators use it too."""
    place, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    require(":" not in device, "device", device, "auto, cuda or cpu under torchrun, which gives each learner a GPU")
    if device == "cpu" or not count:
        return
    if place >= count:
        raise InputError(f"torchrun started more learners than the {count} GPUs here. Lower --nproc-per-node.")
    if torch.cuda.is_initialized():
        torch.cuda.set_device(place)  # `use_gpu` tells the simulators
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[place] if visible else str(place)
