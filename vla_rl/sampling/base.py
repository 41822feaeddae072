"""The sampler contract: all that an algorithm knows about a policy's randomness."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from torch import Tensor, nn

from vla_rl.contracts import InputError
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, Policy, RegressionPolicy, TokenPolicy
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
    def explore(self, context: Batch, rngs: Rngs, annealed: float) -> Sample:
        """Actions with a likelihood. `annealed` runs from 0 to 1 over training."""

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
