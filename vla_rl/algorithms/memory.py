"""Estimating the memory of a run that trains the policy, sharing out what is left, and refusing what cannot fit."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vla_rl.contracts import Env, InputError, Observation
from vla_rl.distributed.device import taken_by_others
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.policy import Batch
from vla_rl.policy.memory import GIB, pass_size, total_memory, weight_bytes
from vla_rl.rollout.contexts import Capacity
from vla_rl.sampling.base import Sampler, measure_acting, weight_storages
from vla_rl.sampling.fast_head import padded_size

LARGEST_MICRO_BATCH = 1024  # by default; a small model gains nothing from more

_RESERVE = 1.5 * GIB  # libraries and the CUDA context
_BACKWARD = 1.5  # the backward pass's own buffers, over what the forward pass keeps for it
_DEVICE_SHARE, _HOST_SHARE = 0.7, 0.6  # of what is left, for contexts; the rest is for what the estimate misses


@dataclass(frozen=True)
class PolicyFootprint:
    """The bytes that a policy and one of its chunks take."""

    weights: int  # all of them
    trained: int  # the trainable ones among them
    pass_overhead: int  # kept for the backward pass, whatever the batch
    activations: int  # kept for the backward pass, per chunk
    inference: int  # the peak while acting, per chunk, as are the rest
    context: int
    observation: int
    record: int  # the trace, the likelihoods and the critic's features
    graph: int = 0  # held by the fast path for each row of its batch, also during the update


def measure_footprint(sampler: Sampler, observation: Observation) -> PolicyFootprint:
    """Measure the policy on `observation`, which holds one sample. It works on the meta device too."""
    policy, weights, acted = sampler.policy, weight_storages(sampler), measure_acting(sampler, observation)
    encoded, sample = acted.encoded, acted.sample
    one, two = (_saved_for_backward(sampler, encoded, sample.trace, copies, weights) for copies in (1, 2))
    return PolicyFootprint(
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


if TYPE_CHECKING:
    from vla_rl.algorithms.on_policy import OnPolicyConfig


@dataclass(frozen=True)
class Machine:
    """The bytes of memory that a machine has, and those that others take."""

    host: int
    gpu: int | None = None  # None: the policy runs on the host
    simulator_host: int = 0  # of those, what the simulator may take
    simulator_gpu: int = 0
    gpu_taken: int = 0  # by other programs

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        host = total_memory(torch.device("cpu"))
        if device.type != "cuda":
            return cls(host)
        # Rounding drops this process's own CUDA context, and lets plans repeat.
        return cls(host, total_memory(device), gpu_taken=taken_by_others(device) // GIB * GIB)

    def beside(self, env: Env) -> "Machine":
        return replace(self, simulator_host=env.host_bytes, simulator_gpu=env.gpu_bytes)

    @property
    def own_gpu(self) -> int:
        """The GPU memory that is left for the learner."""
        return (self.gpu or 0) - self.simulator_gpu - self.gpu_taken


@dataclass(frozen=True)
class MemoryPlan:
    """The memory of one rank, for an iteration in which every episode runs to its limit."""

    capacity: Capacity
    chunks: int
    acting_batch: int
    micro_batch: int
    gpu: float  # bytes
    host: float

    def __str__(self) -> str:
        on_gpu = f"{self.gpu / GIB:.1f} GiB on the GPU and " if self.gpu else ""
        text = f"The run takes up to about {on_gpu}{self.host / GIB:.1f} GiB on the host, besides the simulator."
        if self.capacity.total < self.chunks:
            text += f" Of up to {self.chunks} contexts {self.capacity.total} fit, and others are encoded again."
        return text

    def sizes(self) -> dict[str, int]:
        contexts = {"gpu_contexts": self.capacity.device} if self.gpu else {}
        contexts["host_contexts"] = self.capacity.host
        return {"acting_batch": self.acting_batch, "micro_batch": self.micro_batch, **contexts}


def plan_memory(
    size: PolicyFootprint,
    config: "OnPolicyConfig",
    chunks_per_episode: int,
    slots: int,
    machine: Machine,
    ranks: LearnerGroup = SINGLE_RANK,
) -> MemoryPlan:
    """Choose batch sizes and room for contexts, or refuse the run. The policy acts for `slots` episodes at once."""
    chunks = math.ceil(config.episodes / ranks.size) * chunks_per_episode
    machine, shard = replace(machine, host=machine.host // ranks.on_node), size.trained / ranks.size
    minibatch = math.ceil(chunks / config.minibatches)
    acting_batch, micro_batch, learner = plan_passes(size, config.micro_batch, minibatch, slots, machine, ranks)

    on_gpu = 0
    if machine.gpu:
        room = _budget("device_cache_gib", config.device_cache_gib, machine.own_gpu - learner, _DEVICE_SHARE)
        on_gpu = min(int(room // size.context), chunks)

    def host_room(taken: float) -> float:
        left = machine.host - taken
        if config.host_cache_gib is None:  # the simulator's figure is an upper bound, so it never takes everything
            left = max(left - machine.simulator_host, left / 4)
        return _budget("host_cache_gib", config.host_cache_gib, left, _HOST_SHARE)

    # Copies of the trained weights: those from the start, and the present ones while those stand in. From a GPU come
    # Adam's too, for a checkpoint or while they are offloaded.
    copy = shard if ranks.sharded else size.trained
    start = copy if config.keeps_start_weights() else 0
    host = _RESERVE + 3 * copy + start if machine.gpu else learner + 2 * start
    records = 2 * chunks * size.record  # the collector's, and the rollout's copy
    if on_gpu + host_room(host + records) // size.context < chunks:
        records += chunks * size.observation
    capacity = Capacity(on_gpu, min(int(host_room(host + records) // size.context), chunks - on_gpu))

    if host + records > machine.host or (capacity.total < 1 and config.host_cache_gib is None):
        fewer = int((machine.host - host) / 2 / records * config.episodes)
        fewer -= fewer % config.episodes_per_start()
        advice = f"Lower algo.episodes to {fewer}" if fewer > 0 else "Train fewer weights with policy.train="
        raise _too_large(f"With {config.episodes} episodes an iteration, the run", host + records, machine.host, advice)
    if capacity.total < 1:
        raise InputError(f"One context takes {size.context / GIB:.2g} GiB. Raise algo.host_cache_gib above that.")
    gpu = learner + on_gpu * size.context if machine.gpu else 0.0
    return MemoryPlan(capacity, chunks, acting_batch, micro_batch, gpu, host + records + capacity.host * size.context)


def plan_passes(
    size: PolicyFootprint, wanted: int | None, minibatch: int, slots: int, machine: Machine, ranks: LearnerGroup
) -> tuple[int, int, float]:
    """Return the chunks in one pass of acting and of learning, and the learner's bytes with the larger of the two.

    `wanted` is `algo.micro_batch`, and `minibatch` the most chunks that this rank has in one step.
    """
    # A gradient and two moments, and DDP's buckets. Sharded, also the weights' own shard, and one whole unit twice.
    copies = 4 / ranks.size + 1 / 4 if ranks.sharded else 4 if ranks.size > 1 else 3
    fixed = _RESERVE + size.weights + copies * size.trained + size.pass_overhead
    on_gpu, learning = machine.gpu is not None, _BACKWARD * size.activations
    total = machine.own_gpu if on_gpu else machine.host
    if (least := fixed + size.graph + max(size.inference, learning)) > total:
        advice = "Train fewer weights with policy.train=expert or policy.train=lora, or use runtime.parallel=fsdp"
        if least <= (machine.gpu or 0):
            advice = "The simulator or other programs hold the rest of the GPU: lower sim.workers, or stop them"
        raise _too_large("Even one chunk at a time, the learner", least, total, advice)

    # The graph's memory stays taken during the update, so it leaves that at least one chunk's.
    room = total - fixed
    acting_batch = min(pass_size(room - learning if size.graph else room, size.inference + size.graph, on_gpu), slots)
    room -= padded_size(acting_batch) * size.graph
    micro_batch = wanted or min(pass_size(room, learning, on_gpu), LARGEST_MICRO_BATCH)
    passes = max(acting_batch * size.inference, min(micro_batch, minibatch) * learning)
    if wanted and passes > room:
        advice = f"Lower algo.micro_batch to {pass_size(room, learning, on_gpu)}, or leave it out"
        raise _too_large(f"With algo.micro_batch={micro_batch}, the run", total - room + passes, total, advice)
    return acting_batch, micro_batch, total - room + passes


def _budget(key: str, wanted_gib: float | None, left: float, share: float) -> float:
    if wanted_gib is None:
        return share * max(left, 0.0)
    if wanted_gib * GIB > left > 0:
        raise InputError(
            f"algo.{key} is {wanted_gib:g}, but the rest of the run leaves about {left / GIB:.1f} GiB. "
            "Lower it, or set it to null."
        )
    return wanted_gib * GIB


def _too_large(subject: str, needed: float, total: float, advice: str) -> InputError:
    return InputError(f"{subject} needs about {needed / GIB:.1f} GiB, and there are {total / GIB:.1f} GiB. {advice}.")
