"""FSDP2: each learner holds its rows of the trained weights, of their gradients and of their moments.

It also keeps the whole policy for acting, since learners act a different number of times and so cannot gather weights
as they go. Frozen weights are held once, for both.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from vla_rl.algorithms.scorer import Pass
from vla_rl.contracts import InputError, Observation
from vla_rl.distributed.fsdp_units import find_units
from vla_rl.distributed.group import LearnerGroup
from vla_rl.distributed.replicated import Together
from vla_rl.distributed.shards import own_rows
from vla_rl.sampling.base import Sampler


class Sharded(Together):
    def __init__(self, sampler: Sampler, ranks: LearnerGroup, probe: Observation) -> None:
        super().__init__(sampler, ranks, probe)
        self._whole = sampler.trainable()
        if scalars := [name for name, weight in self._whole.items() if not weight.ndim]:
            raise InputError(f"FSDP cannot shard {scalars[0]}, which has no axis. Use runtime.parallel=ddp.")
        frozen = {weight for weight in self._pass.parameters() if not weight.requires_grad}
        shared: dict[int, Tensor] = {id(each): each for each in (*frozen, *self._pass.buffers())}
        shared |= {id(weight): nn.Parameter(weight.detach().contiguous()) for weight in self._whole.values()}
        twin = copy.deepcopy(sampler, shared)
        self._pass = Pass(twin)
        mesh = init_device_mesh(sampler.policy.device.type, (ranks.size,))
        for unit in find_units(self._pass, self._probe):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)
        self._spread = cast(dict[str, DTensor], twin.trainable())
        self.weights = {name: nn.Parameter(each.to_local().detach()) for name, each in self._spread.items()}

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Outside it the whole weights are the truth, since it is those that a checkpoint loads."""
        with self.ranks.communicating():
            with torch.no_grad():
                self._pass(*self._probe)  # in its first pass, FSDP may move the shards
                cast(FSDPModule, self._pass).reshard()
                for name, weight in self.weights.items():
                    weight.data = self._spread[name].to_local()
                    rows = own_rows(len(self._whole[name]), self.ranks.rank, self.ranks.size)
                    weight.copy_(self._whole[name][rows.start : rows.stop])
            yield
            with torch.no_grad():
                for name, weight in self._whole.items():
                    weight.copy_(self._spread[name].full_tensor())

    def passes(self, index: Tensor, micro_batch: int) -> Iterator[Tensor]:
        """Every pass gathers weights, so all learners make as many."""
        parts = index.split(micro_batch)
        yield from (*parts, *[index[:0]] * (max(self.ranks.all_gather(len(parts))) - len(parts)))
        cast(FSDPModule, self._pass).reshard()
        for name, spread in self._spread.items():
            if spread.grad is not None:
                self.weights[name].grad, spread.grad = cast(DTensor, spread.grad).to_local(), None

    def whole_norm(self, norm: Tensor) -> Tensor:
        return self.ranks.sum(norm.cpu().square()).sqrt().to(norm.device)
