"""The sampler contract, which gives a head's actions a likelihood, and acting in micro-batches that fit the device.

In shapes, B is the batch, H the actions that the head predicts, and W their width in the head. Of those, C actions of D
coordinates reach the environment. S is the number of stochastic steps that have a likelihood: some or all of the K
denoising steps, or 1 for a head that does not denoise.
"""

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
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, Overlaps, Policy, RegressionPolicy, TokenPolicy
from vla_rl.policy.memory import pass_size, total_memory, weight_bytes
from vla_rl.sampling.fast_head import FastHead

P = TypeVar("P", bound=Policy)
Rngs = Sequence[np.random.Generator]  # one for each row of a batch

_SAMPLERS = {
    FlowPolicy: ("flow", "sampler=flow_sde or sampler=flow_noise"),
    DiffusionPolicy: ("diffusion", "sampler=diffusion"),
    TokenPolicy: ("token", "sampler=tokens"),
    RegressionPolicy: ("regression", "sampler=gaussian"),
}


_ALWAYS_FITS = 4  # rows; a batch this small is not worth measuring
_FREE_SHARE = 0.5  # of the memory beside the weights that acting takes by default; simulators may need the rest


@dataclass(frozen=True)
class Sample:
    """What `Sampler.explore` returns. `policy.to_env(actions, context)` converts the actions for the environment."""

    actions: Tensor  # [B, H, W], in the head's units
    trace: Batch  # the random path that led to them: keep it, and pass it to `Sampler.score`
    log_probs: Tensor  # float32 [B, S, C, D], under the weights that sampled


@dataclass(frozen=True)
class Scores:
    """What `Sampler.score` returns: a value for each stochastic step, executed action and real coordinate."""

    log_probs: Tensor  # float32 [B, S, C, D]
    entropy: Tensor  # float32 [B, S, C, D], in nats


class Sampler(ABC):
    """Draws actions from a policy's head, and gives them a likelihood. `SamplerConfig.build` makes one.

    The methods take a `context` of B rows, which is `policy.condition(policy.encode(observation))`. Row b takes its
    noise from `rngs[b]` alone, so that it does not depend on the rest of the batch. Only `score` keeps gradients.
    """

    policy: Policy
    head: FastHead | None = None  # the fast path, through which a denoising loop calls the policy while it acts
    acting_batch: int | None = None  # the most rows in one pass; None: not yet fitted to the device
    takes_overlaps: bool = False  # whether `continue_from` uses its `overlaps`

    @abstractmethod
    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        """Return actions `[B, H, W]` in the head's units, as the policy is evaluated and deployed."""

    @abstractmethod
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        """Sample actions with exploration noise. `progress` runs from 0 to 1 over training, and anneals the noise."""

    @abstractmethod
    def score(self, context: Batch, trace: Any) -> Scores:
        """Return the log-probabilities and entropy of a `Sample.trace` under the current weights.

        While the weights are unchanged, the log-probabilities equal the sample's own, up to rounding.
        """

    def steer(self, context: Batch, noise: Tensor) -> Tensor:
        """Denoise the initial `noise` `[B, H, W]` into actions `[B, H, W]`, without adding any more noise.

        Raises `TypeError` for a head that does not denoise.
        """
        raise TypeError(f"{self.policy.label} has no initial noise.")

    def continue_from(self, context: Batch, rngs: Rngs, overlaps: Overlaps) -> Tensor:
        """Like `act`, but guide each row towards its overlap: the actions that a robot is still executing.

        A sampler that overrides this also sets `takes_overlaps`.
        """
        return self.act(context, rngs)

    def own_weights(self) -> dict[str, nn.Parameter]:
        """Return the trained weights that only exploration uses, and that are not saved with the policy."""
        return {}

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return every weight that an optimiser should update, by name: the policy's and the sampler's own."""
        return self.policy.trainable() | {f"sampler.{name}": weight for name, weight in self.own_weights().items()}

    def counted(self, values: Tensor) -> Tensor:
        """Return the view `[..., C, D]` of `values` `[..., H, W]` that reaches the environment."""
        return values[..., self.policy.executed, : self.policy.conventions.action.size]


class SamplerConfig(ABC):
    """The `sampler.*` settings, as a dataclass named by `sampler._target_`."""

    exploring_keys: ClassVar[tuple[str, ...]] = ()  # the keys that matter only to `explore` and `score`

    @abstractmethod
    def build(self, policy: Policy) -> Sampler:
        """Return a sampler for `policy`. Raises `InputError` if it cannot drive the policy's kind of head."""


@dataclass(kw_only=True)
class DenoisingConfig(SamplerConfig):
    """The settings of a sampler that calls the head once for each denoising step."""

    # "auto": a CUDA graph where the head allows it; "compile": also `torch.compile`.
    fast_path: Literal["auto", "compile", "plain"] = "auto"


def require_head(policy: Policy, head: type[P], sampler: str) -> P:
    """Return `policy` if it has this kind of `head`. Otherwise refuse it, and name the samplers that fit."""
    if isinstance(policy, head):
        return policy
    for other, (name, choices) in _SAMPLERS.items():
        if isinstance(policy, other):
            raise InputError(f"sampler={sampler} cannot drive the {name} head of {policy.label}. Use {choices}.")
    raise InputError(f"{policy.label} must derive from one of {', '.join(each.__name__ for each in _SAMPLERS)}.")


@dataclass(frozen=True)
class ActingMeasurement:
    """What exploring on one observation produced, and the memory that it took."""

    encoded: Batch
    sample: Sample
    peak: int  # bytes that were alive at once
    graph: int  # bytes that the fast path holds for it, also between calls


def micro_batches(sampler: Sampler, observation: Observation) -> Iterator[tuple[slice, Observation]]:
    """Yield each slice of rows and its part of `observation`. Parts are near-equal, and fit `sampler.acting_batch`."""
    rows = len(observation)
    if sampler.acting_batch is None and rows > _ALWAYS_FITS:
        policy, measured = sampler.policy, measure_acting(sampler, observation.take([0]))
        room = _FREE_SHARE * (total_memory(policy.device) - weight_bytes(policy))
        sampler.acting_batch = pass_size(room, measured.peak + measured.graph, policy.device.type == "cuda")
    parts = math.ceil(rows / (sampler.acting_batch or rows))
    for start, stop in pairwise(rows * part // parts for part in range(parts + 1)):
        yield slice(start, stop), observation if parts == 1 else observation.take(range(start, stop))


@torch.no_grad()
def measure_acting(sampler: Sampler, observation: Observation) -> ActingMeasurement:
    """Measure the memory of exploring on an `observation` of one row. It works on the meta device too."""
    policy, head = sampler.policy, sampler.head
    with head.plain() if head else nullcontext(), _PeakMemory(weight_storages(sampler)) as memory:
        encoded = policy.encode(observation)
        context = policy.condition(encoded)
        sample = sampler.explore(context, [np.random.default_rng(0)], 0.0)
    # A copy of the context, and about half as much for one step's activations.
    graph = int(1.5 * context.nbytes) if policy.capturable and policy.device.type != "cpu" else 0
    return ActingMeasurement(encoded, sample, memory.peak, graph)


def weight_storages(sampler: Sampler) -> set[int]:
    """Return the ids of the weights' storages. A storage keeps its Python object, and so its id, while it lives."""
    return {id(weight.untyped_storage()) for weight in (*sampler.policy.parameters(), *sampler.own_weights().values())}


class _PeakMemory(TorchDispatchMode):
    """Tracks the peak bytes of the tensors made within it, except those computed from weights alone."""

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
