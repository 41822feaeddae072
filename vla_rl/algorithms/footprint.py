"""Measuring what one policy and one of its samples take in memory. It works on the meta device too."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Batch
from vla_rl.policy.room import weight_bytes
from vla_rl.sampling.acting import measure_acting, weight_storages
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
    graph: int = 0  # held by the fast path for each row of its batch, also during the update


def measure_footprint(sampler: Sampler, observation: Observation) -> Footprint:
    """`observation` holds one sample."""
    policy, weights, acted = sampler.policy, weight_storages(sampler), measure_acting(sampler, observation)
    encoded, sample = acted.encoded, acted.sample
    one, two = (_saved_for_backward(sampler, encoded, sample.trace, copies, weights) for copies in (1, 2))
    return Footprint(
        weights=weight_bytes(policy),
        trained=sum(weight.nbytes for weight in sampler.trainable().values()),
        pass_overhead=max(2 * one - two, 0),
        activations=max(two - one, 0) + encoded.nbytes,
        inference=acted.peak,
        context=encoded.nbytes,
        observation=observation.nbytes,
        record=sample.trace.nbytes + 3 * sample.log_probs.nbytes + 2 * 4 * policy.feature_size,
        graph=acted.graph,
    )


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
