"""Acting for any number of slots, in micro-batches that fit the device."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vla_rl.contracts import Observation
from vla_rl.policy import Batch
from vla_rl.policy.room import pass_size, total_memory, weight_bytes
from vla_rl.sampling.base import Sample, Sampler

_ALWAYS_FITS = 4  # so few rows are not worth a measurement
_FREE_SHARE = 0.5  # of the memory beside the weights, where no plan says more; simulators may need the rest


@dataclass(frozen=True)
class Acted:
    """One observation's way through a policy."""

    encoded: Batch
    sample: Sample
    peak: int  # bytes that were alive at once
    graph: int  # bytes that the fast path holds for it, also between calls


def micro_batches(sampler: Sampler, observation: Observation) -> Iterator[tuple[slice, Observation]]:
    """Its rows in parts of about equal size, none larger than `sampler.acting_batch`."""
    rows = len(observation)
    if sampler.acting_batch is None and rows > _ALWAYS_FITS:
        policy, acted = sampler.policy, measure_acting(sampler, observation.take([0]))
        room = _FREE_SHARE * (total_memory(policy.device) - weight_bytes(policy))
        sampler.acting_batch = pass_size(room, acted.peak + acted.graph, policy.device.type == "cuda")
    parts = math.ceil(rows / (sampler.acting_batch or rows))
    for start, stop in pairwise(rows * part // parts for part in range(parts + 1)):
        yield slice(start, stop), observation if parts == 1 else observation.take(range(start, stop))


@torch.no_grad()
def measure_acting(sampler: Sampler, observation: Observation) -> Acted:
    """`observation` holds one sample. It works on the meta device too."""
    policy, head = sampler.policy, sampler.head
    with head.plain() if head else nullcontext(), _Peak(weight_storages(sampler)) as memory:
        encoded = policy.encode(observation)
        context = policy.condition(encoded)
        sample = sampler.explore(context, [np.random.default_rng(0)], 0.0)
    # A copy of the context, and about half as much for one step's activations.
    graph = int(1.5 * context.nbytes) if policy.capturable and policy.device.type != "cpu" else 0
    return Acted(encoded, sample, memory.peak, graph)


def weight_storages(sampler: Sampler) -> set[int]:
    """A storage keeps its Python object, and so its id, for as long as it lives."""
    return {id(weight.untyped_storage()) for weight in (*sampler.policy.parameters(), *sampler.own_weights().values())}


class _Peak(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors made within it from anything but weights alone."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self._weights, self.peak = weights, 0
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, read = function(*args, **(kwargs or {})), {id(storage) for storage in _storages(args)}
        if not read or read - self._weights:
            for storage in _storages(result):
                if id(storage) not in read and id(storage) not in self._alive:
                    self._alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._alive.pop, id(storage))
            self.peak = max(self.peak, sum(self._alive.copy().values()))
        return result


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    if isinstance(values, Tensor):
        yield values.untyped_storage()
    for each in values if isinstance(values, list | tuple) else ():
        yield from _storages(each)
