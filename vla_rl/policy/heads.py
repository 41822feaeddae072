"""The four ways in which a policy can give actions. No `forward` changes its context."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vla_rl.policy.base import Policy


class FlowPolicy(Policy):
    """A head that predicts the velocity ε − action at x_t = t·ε + (1 − t)·action: t = 1 is noise."""

    denoising_steps: int
    shares_contexts: bool = False  # whether `forward` also takes G samples in a row for each row of its context

    @abstractmethod
    def forward(self, context: Any, x: Tensor, time: Tensor) -> Tensor:
        """The float32 velocity `[B, H, W]` at `x` `[B, H, W]` and `time` `[B]`."""

    def velocities(self, context: Any, x: Tensor, time: Tensor) -> Tensor:
        """`[B, G, H, W]` for G samples of each context, at `x` `[B, G, H, W]` and `time` `[B, G]`."""
        if self.shares_contexts:
            return self(context, x.flatten(0, 1), time.flatten()).view(x.shape)
        samples = zip(x.unbind(1), time.unbind(1), strict=True)
        return torch.stack([self(context, *sample).float() for sample in samples], dim=1)


@dataclass(frozen=True)
class NoiseSchedule:
    """At level l, x = sqrt(ᾱ_l)·action + sqrt(1 − ᾱ_l)·ε. The names of choices are those of diffusers."""

    alpha_bars: tuple[float, ...]  # ᾱ of every level that the head was trained on, cleanest first
    levels: tuple[int, ...]  # the K that inference visits, noisiest first
    destinations: tuple[float, ...]  # the ᾱ at which each of the K steps arrives
    solver: str = "ddim"  # how the policy is deployed: "ddim" adds no noise on the way, "ddpm" does
    prediction: str = "epsilon"  # or "sample", "v_prediction"
    clip: float | None = None  # the bound on each step's estimate of the clean action


class DiffusionPolicy(Policy):
    """A head that denoises actions at discrete levels."""

    schedule: NoiseSchedule

    @property
    def denoising_steps(self) -> int:
        return len(self.schedule.levels)

    @abstractmethod
    def forward(self, context: Any, x: Tensor, level: Tensor) -> Tensor:
        """The float32 `schedule.prediction` `[B, H, W]` at `x` `[B, H, W]` and the integer `level` `[B]`."""


class TokenPolicy(Policy):
    """A head that picks one of `bins` tokens for each coordinate, all at once or one after another."""

    bins: int

    @abstractmethod
    def forward(self, context: Any, tokens: Tensor) -> Tensor:
        """float32 logits `[B, H, W, bins]`. Each may depend on the `tokens` `[B, H, W]` that come before it."""

    def generate(self, context: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and their logits, each token being argmax(logits + `noise` `[B, H, W, bins]`).

        This is the parallel form. A head that reads its earlier tokens overrides it.
        """
        logits = self(context, torch.zeros(noise.shape[:3], dtype=torch.long, device=noise.device))
        return (logits + noise).argmax(dim=3), logits

    @abstractmethod
    def to_tokens(self, actions: Tensor) -> Tensor:
        """The head's actions `[B, H, W]` as integers from 0 to `bins` − 1."""

    @abstractmethod
    def from_tokens(self, tokens: Tensor) -> Tensor:
        """The head's actions `[B, H, W]` that `tokens` stand for."""


class RegressionPolicy(Policy):
    """A head that gives the actions themselves."""

    @abstractmethod
    def forward(self, context: Any) -> Tensor:
        """float32 actions `[B, H, W]`, in the head's units."""
