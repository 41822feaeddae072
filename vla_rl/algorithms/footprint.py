"""Measuring what one policy and one of its samples take in memory. It works on the meta device too."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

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
    context: int  # per chunk, as are the next two
    observation: int
    record: int  # the trace, the likelihoods and the critic's features


def measure_footprint(sampler: Sampler, encoded: Batch, observation_bytes: int) -> Footprint:
    """`encoded` holds one sample."""
    policy = sampler.policy
    with torch.no_grad():
        sample = sampler.explore(policy.condition(encoded), [np.random.default_rng(0)], 0.0)
    one, two = (_saved_for_backward(sampler, encoded, sample.trace, copies) for copies in (1, 2))
    return Footprint(
        weights=weight_bytes(policy),
        trained=sum(weight.nbytes for weight in sampler.trainable().values()),
        pass_overhead=max(2 * one - two, 0),
        activations=max(two - one, 0) + encoded.nbytes,
        context=encoded.nbytes,
        observation=observation_bytes,
        record=sample.trace.nbytes + 3 * sample.log_probs.nbytes + 2 * 4 * policy.feature_size,
    )


def _saved_for_backward(sampler: Sampler, encoded: Batch, trace: Batch, copies: int) -> int:
    # A storage keeps its Python object, and so its id, while these dictionaries hold it.
    weights = {id(storage): storage for storage in (weight.untyped_storage() for weight in sampler.policy.parameters())}
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage
        return tensor.detach()

    rows = torch.zeros(copies, dtype=torch.long)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        sampler.score(sampler.policy.condition(encoded[rows]), trace[rows])
    return sum(storage.nbytes() for key, storage in saved.items() if key not in weights)
