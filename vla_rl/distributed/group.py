"""The ranks of a run: forming their process group, and the collectives among them."""

import logging
import os
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vla_rl.contracts import InputError, RunError, require
from vla_rl.distributed.config import RuntimeConfig

T = TypeVar("T")


_LOOPBACK = "127.0.0.1"
_TORCHRUN_KILLS_S = 30


class RankLost(RunError):
    """Another learner has ended or is silent, so nothing more can be done together."""


@dataclass(frozen=True)
class LearnerGroup:
    """The ranks that train one policy. All must make the same calls in the same order, and get the same answers.

    With one rank, every call returns at once and needs no process group.
    """

    rank: int = 0
    size: int = 1
    on_node: int = 1  # learners that share this machine's memory and cores
    sharded: bool = False
    offload: bool = False

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with self.communicating():
                dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """Return the `value` of rank 0."""
        values = [value]
        if self.size > 1:
            with self.communicating():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    def sum(self, value: Any) -> Any:
        """Return the sum over the ranks of a number, or of a small tensor on the host."""
        first, *others = self.all_gather(value)
        return sum(others, first)

    def mean(self, values: Tensor) -> float:
        """Return the mean of the elements of all ranks' `values`."""
        return self.sum(float(values.sum())) / self.sum(values.numel())

    def all_gather_cat(self, values: Tensor) -> Tensor:
        """Return all ranks' `values`, which are on the host, joined along the first axis."""
        return torch.cat(self.all_gather(values))

    def sum_gradients(self, weights: Iterable[nn.Parameter]) -> None:
        """Replace the gradient of each of `weights` by its sum over the ranks."""
        if self.size > 1:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            flat = torch.cat([each.flatten() for each in gradients])
            with self.communicating():
                dist.all_reduce(flat)
            for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        """If any rank raises within this block, all do. The block must make no collective call."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except (InputError, RunError) as error:
            self.all_gather(error)
            raise
        for rank, found in enumerate(self.all_gather(None)):
            if isinstance(found, Exception):
                raise (InputError if isinstance(found, InputError) else RunError)(f"Learner {rank}: {found}")

    def minibatches(self, episode: Tensor, epochs: int, per_epoch: int, shuffler: torch.Generator) -> Iterator[Tensor]:
        """Yield this rank's rows, perhaps none, of each minibatch that a single rank would draw from all rows.

        `episode` `[N]` gives the place of each of this rank's rows among those of all ranks.
        """
        everyones = self.all_gather(episode)
        rows = torch.cat(everyones).argsort(stable=True) - sum(map(len, everyones[: self.rank]))
        for _ in range(epochs):
            for drawn in rows[torch.randperm(len(rows), generator=shuffler)].tensor_split(min(per_epoch, len(rows))):
                yield drawn[(drawn >= 0) & (drawn < len(episode))]

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Within it, a failure to reach another rank raises `RankLost`."""
        try:
            yield
        except RuntimeError as error:  # gloo has no class of its own
            if self.size == 1 or not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            raise RankLost(
                f"Learner {self.rank} cannot reach another, which may have ended or been silent for runtime.timeout_s. "
                "Its own output may say why. run.resume=true continues from the last checkpoint. "
                f"(PyTorch: {' '.join(str(error).split())[:600]})"
            ) from error


SINGLE_RANK = LearnerGroup()


@contextmanager
def join_group(
    runtime: RuntimeConfig, device: torch.device, rank: int, size: int, store: dist.Store | None = None
) -> Iterator[LearnerGroup]:
    """Yield the group of `size` ranks. Without a `store`, torchrun's variables say where they meet.

    A process group that the caller has formed is used, and kept.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ and runtime.grace_s >= _TORCHRUN_KILLS_S and not rank:
        logging.getLogger(__name__).warning(
            f"Note: runtime.grace_s is {runtime.grace_s:g}, but torchrun kills its learners {_TORCHRUN_KILLS_S} s "
            "after a signal, also within a save. Lower it, so that the checkpoint has time too."
        )
    if size == 1:
        yield LearnerGroup(offload=runtime.offload)
        return
    ranks, formed = LearnerGroup(rank, size), dist.is_initialized()
    with ranks.communicating():
        if not formed:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            timeout = timedelta(seconds=runtime.timeout_s)
            if store is None and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
                store = _keep_on_loopback(rank, timeout)
            dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    try:
        on_node = ranks.all_gather(socket.gethostname()).count(socket.gethostname())
        yield LearnerGroup(rank, size, on_node, runtime.parallel == "fsdp", runtime.offload)
    finally:
        if not formed:
            dist.destroy_process_group()


def host_store(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Open the store where ranks meet. It listens on `host` alone, where PyTorch's own would on every interface."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def _keep_on_loopback(rank: int, timeout: timedelta) -> dist.Store | None:
    """Keep ranks that share one node on loopback. Returns their store, unless torchrun has opened one."""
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
