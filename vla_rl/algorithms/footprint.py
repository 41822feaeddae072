"""Measuring what one policy and one of its samples take in memory. It works on the meta device too."""

import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vla_rl.contracts import Observation
from vla_rl.policy import Batch
from vla_rl.policy.room import weight_bytes
from vla_rl.sampling.base import Sampler


@dataclass(frozen=True)
class Footprint:
    """Bytes."""

    weights: int  # all of them
    trained: int  # the trainable ones among them
    pass_overhead: int  # kept for the backward pass, whatever the batch
    activations: int  # kept for the backward pass, per chunk
    inference: int  # the peak while acting, per chunk, as are the rest
    context: int
    observation: int
    record: int  # the trace, the likelihoods and the critic's features


def measure_footprint(sampler: Sampler, observation: Observation) -> Footprint:
    """`observation` holds one sample."""
    policy = sampler.policy
    # A storage keeps its Python object, and so its id, for as long as it lives.
    weights = {id(weight.untyped_storage()) for weight in (*policy.parameters(), *sampler.own_weights().values())}
    with torch.no_grad(), _Peak(weights) as acting:
        encoded = policy.encode(observation)
        sample = sampler.explore(policy.condition(encoded), [np.random.default_rng(0)], 0.0)
    one, two = (_saved_for_backward(sampler, encoded, sample.trace, copies, weights) for copies in (1, 2))
    return Footprint(
        weights=weight_bytes(policy),
        trained=sum(weight.nbytes for weight in sampler.trainable().values()),
        pass_overhead=max(2 * one - two, 0),
        activations=max(two - one, 0) + encoded.nbytes,
        inference=acting.peak,
        context=encoded.nbytes,
        observation=observation.nbytes,
        record=sample.trace.nbytes + 3 * sample.log_probs.nbytes + 2 * 4 * policy.feature_size,
    )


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


def _saved_for_backward(sampler: Sampler, encoded: Batch, trace: Batch, copies: int, weights: Collection[int]) -> int:
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage
        return tensor.detach()

    rows = torch.zeros(copies, dtype=torch.long)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        sampler.score(sampler.policy.condition(encoded[rows]), trace[rows])
    return sum(storage.nbytes() for key, storage in saved.items() if key not in weights)
