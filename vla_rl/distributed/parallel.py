"""DDP and FSDP2 around a plain module, for `PolicyOptimizer`.

Both offer the `module` to call, the `weights` to step, a `scoring` context around all passes, the `micro_batches` of
this rank's rows, and the `global_norm` of a gradient. Once the micro-batches are through, `weights` hold the gradients
of all ranks. A micro-batch may be empty.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vla_rl.contracts import InputError
from vla_rl.distributed.fsdp_units import find_units
from vla_rl.distributed.group import LearnerGroup
from vla_rl.distributed.shards import own_rows


class Replicated:
    """DDP: every rank holds all weights, gradients and moments.

    The ranks start from equal weights, which the run checks by their hash, so none are sent.
    """

    def __init__(
        self, module: nn.Module, weights: Mapping[str, nn.Parameter], ranks: LearnerGroup, example: tuple[Any, ...]
    ) -> None:
        self.weights, self._ranks = weights, ranks
        self.module = DistributedDataParallel(
            module,
            broadcast_buffers=False,
            init_sync=False,
            find_unused_parameters=True,  # such as the last layer of a backbone whose keys alone are read
            gradient_as_bucket_view=True,
        )

    def scoring(self) -> AbstractContextManager[None]:
        return self._ranks.communicating()

    def micro_batches(self, rows: Tensor, size: int) -> Iterator[Tensor]:
        *earlier, last = rows.split(size)
        with self.module.no_sync():
            yield from earlier
        yield last

    def global_norm(self, norm: Tensor) -> Tensor:
        return norm


class Sharded:
    """FSDP2: each rank holds its rows of the trained weights, of their gradients and of their moments.

    It trains a copy of the module and keeps the whole original for acting, since ranks act a different number of times
    and so cannot gather weights as they go. Frozen weights are held once, for both.
    """

    def __init__(
        self, module: nn.Module, weights: Mapping[str, nn.Parameter], ranks: LearnerGroup, example: tuple[Any, ...]
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # FSDP is slow to import
        from torch.distributed.fsdp import fully_shard

        self._whole, self._ranks, self._example = weights, ranks, example
        if scalars := [name for name, weight in weights.items() if not weight.ndim]:
            raise InputError(f"FSDP cannot shard {scalars[0]}, which has no axis. Use runtime.parallel=ddp.")
        frozen = {weight for weight in module.parameters() if not weight.requires_grad}
        shared: dict[int, Tensor] = {id(each): each for each in (*frozen, *module.buffers())}
        shared |= {id(weight): nn.Parameter(weight.detach().contiguous()) for weight in weights.values()}
        self.module: Any = copy.deepcopy(module, shared)
        mesh = init_device_mesh(next(iter(weights.values())).device.type, (ranks.size,))
        for unit in find_units(self.module, example):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)
        paths = {weight: path for path, weight in module.named_parameters()}
        # Each is a DTensor now.
        self._spread: dict[str, Any] = {name: self.module.get_parameter(paths[each]) for name, each in weights.items()}
        self.weights = {name: nn.Parameter(each.to_local().detach()) for name, each in self._spread.items()}

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Outside it the whole weights are the true ones, since a checkpoint is loaded into those."""
        with self._ranks.communicating():
            with torch.no_grad():
                self.module(*self._example)  # in its first pass, FSDP may move the shards
                self.module.reshard()
                for name, weight in self.weights.items():
                    weight.data = self._spread[name].to_local()
                    rows = own_rows(len(self._whole[name]), self._ranks.rank, self._ranks.size)
                    weight.copy_(self._whole[name][rows.start : rows.stop])
            yield
            with torch.no_grad():
                for name, weight in self._whole.items():
                    weight.copy_(self._spread[name].full_tensor())

    def micro_batches(self, rows: Tensor, size: int) -> Iterator[Tensor]:
        """Every pass gathers weights, so all ranks make equally many."""
        parts = rows.split(size)
        most = max(self._ranks.all_gather(len(parts)))
        yield from parts
        for _ in range(most - len(parts)):
            yield rows[:0]
        self.module.reshard()
        for name, spread in self._spread.items():
            if spread.grad is not None:
                self.weights[name].grad, spread.grad = spread.grad.to_local(), None

    def global_norm(self, norm: Tensor) -> Tensor:
        return self._ranks.sum(norm.cpu().square()).sqrt().to(norm.device)
