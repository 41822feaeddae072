"""The sampler contract, which gives a head's actions a likelihood, and acting in micro-batches that fit the device."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from vla_rl.contracts import InputError, Observation
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, Policy, RegressionPolicy, TokenPolicy
from vla_rl.policy.memory import pass_size, total_memory, weight_bytes
from vla_rl.sampling.fast_head import FastHead

P = TypeVar("P", bound=Policy)
Rngs = Sequence[np.random.Generator]

_SAMPLERS = {
    FlowPolicy: ("flow", "sampler=flow_sde or sampler=flow_noise"),
    DiffusionPolicy: ("diffusion", "sampler=diffusion"),
    TokenPolicy: ("token", "sampler=tokens"),
    RegressionPolicy: ("regression", "sampler=gaussian"),
}


@dataclass(frozen=True)
class Sample:
    actions: Tensor  # [B, H, W], in the head's units
    trace: Batch  # what `Sampler.score` needs
    log_probs: Tensor  # [B, S, C, D]: per stochastic step, executed action and real coordinate


@dataclass(frozen=True)
class Scores:
    """float32 `[B, S, C, D]`."""

    log_probs: Tensor
    entropy: Tensor


class Sampler(ABC):
    """Row b takes its noise from `rngs[b]` alone, so that it does not depend on the rest of the batch."""

    policy: Policy
    head: FastHead | None = None  # through which a denoising loop calls the policy while it acts
    acting_batch: int | None = None  # the most rows in one pass; None: not yet fitted to the device

    @abstractmethod
    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        """Actions `[B, H, W]` as the policy is evaluated and deployed."""

    @abstractmethod
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        """Actions with a likelihood. `progress` runs from 0 to 1 over training."""

    @abstractmethod
    def score(self, context: Batch, trace: Any) -> Scores:
        """The likelihood of `trace` under the present weights."""

    def steer(self, context: Batch, noise: Tensor) -> Tensor:
        """The actions `[B, H, W]` that a denoising head makes of its initial `noise` `[B, H, W]`, adding no more."""
        raise TypeError(f"{self.policy.label} has no initial noise.")

    def own_weights(self) -> dict[str, nn.Parameter]:
        """Trained weights that only exploration uses, and that are therefore no part of the policy."""
        return {}

    def trainable(self) -> dict[str, nn.Parameter]:
        return self.policy.trainable() | {f"sampler.{name}": weight for name, weight in self.own_weights().items()}

    def counted(self, values: Tensor) -> Tensor:
        """`[..., H, W]` cut to the `[..., C, D]` that reach the environment."""
        return values[..., self.policy.executed, : self.policy.conventions.action.size]


class SamplerConfig(ABC):
    """The `sampler.*` settings, as a dataclass named by `sampler._target_`."""

    exploring_keys: ClassVar[tuple[str, ...]] = ()  # those that have no effect where a policy only acts

    @abstractmethod
    def build(self, policy: Policy) -> Sampler:
        """Refuses a policy whose head this sampler cannot drive."""


@dataclass(kw_only=True)
class DenoisingConfig(SamplerConfig):
    """Of a sampler that calls the head once for each denoising step."""

    # "auto": a CUDA graph where the head allows it; "compile": also `torch.compile`.
    fast_path: Literal["auto", "compile", "plain"] = "auto"


def require_head(policy: Policy, head: type[P], sampler: str) -> P:
    if isinstance(policy, head):
        return policy
    for other, (name, choices) in _SAMPLERS.items():
        if isinstance(policy, other):
            raise InputError(f"sampler={sampler} cannot drive the {name} head of {policy.label}. Use {choices}.")
    raise InputError(f"{policy.label} must derive from one of {', '.join(each.__name__ for each in _SAMPLERS)}.")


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
