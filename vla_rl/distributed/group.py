"""Forming a team's process group."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require
from vla_rl.distributed.config import RuntimeConfig
from vla_rl.distributed.team import Team

_LOOPBACK = "127.0.0.1"
_TORCHRUN_KILLS_S = 30


@contextmanager
def joined(
    runtime: RuntimeConfig, device: torch.device, rank: int, size: int, store: dist.Store | None = None
) -> Iterator[Team]:
    """Without a `store`, torchrun's variables say where to meet. A group that the caller formed is used, and kept."""
    if "TORCHELASTIC_RUN_ID" in os.environ and runtime.grace_s >= _TORCHRUN_KILLS_S and not rank:
        logging.getLogger(__name__).warning(
            f"Note: runtime.grace_s is {runtime.grace_s:g}, but torchrun kills its learners {_TORCHRUN_KILLS_S} s "
            "after a signal, also within a save. Lower it, so that the checkpoint has time too."
        )
    if size == 1:
        yield Team(offload=runtime.offload)
        return
    team, formed = Team(rank, size), dist.is_initialized()
    with team.talking():
        if not formed:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            timeout = timedelta(seconds=runtime.timeout_s)
            if store is None and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
                store = _keep_on_loopback(rank, timeout)
            dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    try:
        on_node = team.gather(socket.gethostname()).count(socket.gethostname())
        yield Team(rank, size, on_node, runtime.parallel == "fsdp", runtime.offload)
    finally:
        if not formed:
            dist.destroy_process_group()


def host_store(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Where learners meet. It listens on `host` alone, where PyTorch's own would on every interface."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def _keep_on_loopback(rank: int, timeout: timedelta) -> dist.Store | None:
    """For learners that are all on one node. Their store, unless torchrun has opened one."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "False":
        return None
    port = int(os.environ["MASTER_PORT"])
    return dist.TCPStore(_LOOPBACK, port, timeout=timeout) if rank else host_store(_LOOPBACK, port, timeout)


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
