"""Estimating an on-policy run's memory, sharing out what is left, and refusing a plan that cannot fit."""

import math
from dataclasses import dataclass, replace

import torch

from vla_rl.algorithms.footprint import Footprint
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.contracts import InputError
from vla_rl.distributed.team import ALONE, Team
from vla_rl.policy.room import GIB, total_memory
from vla_rl.rollout.contexts import Capacity

_RESERVE = 1.5 * GIB  # libraries and the CUDA context
_BACKWARD = 1.5  # the backward pass's own buffers, over what the forward pass keeps for it
_DEVICE_SHARE, _HOST_SHARE = 0.7, 0.5  # of what is left, for contexts; the simulators live in the host's rest


@dataclass(frozen=True)
class Machine:
    """Bytes."""

    host: int
    gpu: int | None = None  # None: the policy runs on the host

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        return cls(total_memory(torch.device("cpu")), total_memory(device) if device.type == "cuda" else None)


@dataclass(frozen=True)
class MemoryPlan:
    """Of one learner, for an iteration in which every episode runs to its limit."""

    capacity: Capacity
    chunks: int
    gpu: float  # bytes
    host: float

    def __str__(self) -> str:
        on_gpu = f"{self.gpu / GIB:.1f} GiB on the GPU and " if self.gpu else ""
        text = f"Memory: up to about {on_gpu}{self.host / GIB:.1f} GiB on the host, besides the simulator."
        if self.capacity.total < self.chunks:
            text += f" Of up to {self.chunks} contexts {self.capacity.total} fit, so updates may go block by block."
        return text


def plan_memory(
    size: Footprint, config: OnPolicyConfig, chunks_per_episode: int, slots: int, machine: Machine, team: Team = ALONE
) -> MemoryPlan:
    chunks = math.ceil(config.episodes / team.size) * chunks_per_episode
    machine, shard = replace(machine, host=machine.host // team.on_node), size.trained / team.size
    # A gradient and two moments, and DDP's buckets. Sharded, also the weights' own shard, and one whole unit twice.
    training = 4 * shard + size.trained / 4 if team.sharded else (3 + (team.size > 1)) * size.trained
    learner = _learner(size, training, config, chunks, slots, machine)
    # Copies of the trained weights: from the start, from before the update, the present ones while either stands in,
    # and Adam's for a checkpoint or while they are offloaded.
    copies = (shard if team.sharded else size.trained) * (bool(config.start_kl_weight) + (3 if machine.gpu else 2))
    host = copies + (_RESERVE if machine.gpu else learner)

    on_gpu = 0
    if machine.gpu:
        room = _budget("device_cache_gib", config.device_cache_gib, machine.gpu - learner, _DEVICE_SHARE)
        on_gpu = min(int(room // size.context), chunks)
    records = 2 * chunks * size.record  # the collector's, and the rollout's copy
    room = _budget("host_cache_gib", config.host_cache_gib, machine.host - host - records, _HOST_SHARE)
    if on_gpu + room // size.context < chunks:
        records += chunks * size.observation
        room = _budget("host_cache_gib", config.host_cache_gib, machine.host - host - records, _HOST_SHARE)
    capacity = Capacity(on_gpu, min(int(room // size.context), chunks - on_gpu))

    if host + records > machine.host or (capacity.total < 1 and config.host_cache_gib is None):
        fewer = int(_HOST_SHARE * (machine.host - host) / records * config.episodes)
        fewer -= fewer % getattr(config, "group_size", 1)
        advice = f"Lower algo.episodes to {fewer}" if fewer > 0 else "Train fewer weights with policy.train="
        raise _too_large(f"With {config.episodes} episodes an iteration, the run", host + records, machine.host, advice)
    if capacity.total < 1:
        raise InputError(f"One context takes {size.context / GIB:.2g} GiB. Raise algo.host_cache_gib above that.")
    gpu = learner + on_gpu * size.context if machine.gpu else 0.0
    return MemoryPlan(capacity, chunks, gpu, host + records + capacity.host * size.context)


def _learner(
    size: Footprint, training: float, config: OnPolicyConfig, chunks: int, slots: int, machine: Machine
) -> float:
    """The weights, what `training` them adds, and the larger of a micro-batch and acting."""
    total, fixed = machine.gpu or machine.host, _RESERVE + size.weights + training + size.pass_overhead
    micro_batch = min(config.micro_batch, math.ceil(chunks / config.minibatches))
    passes = {"algo.micro_batch": (micro_batch, _BACKWARD * size.activations), "sim.slots": (slots, size.inference)}
    if (least := fixed + max(each for _, each in passes.values())) > total:
        advice = "Train fewer weights with policy.train=expert or policy.train=lora, or use runtime.parallel=fsdp"
        raise _too_large("Even one chunk at a time, the learner", least, total, advice)
    for key, (count, each) in passes.items():
        if fixed + count * each > total:
            smaller = max(int((total - fixed) / each / 2), 1)  # half of the room, so that the rollout has some too
            raise _too_large(f"With {key}={count}, the run", fixed + count * each, total, f"Lower {key} to {smaller}")
    return fixed + max(count * each for count, each in passes.values())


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
