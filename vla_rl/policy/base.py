"""The policy contract: a `Policy` with one of four heads, or an `Agent` that only acts. Neither holds RL code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.contracts import Conventions, InputError, Observation
from vla_rl.policy.batch import Batch


class Model(nn.Module, ABC):
    """What a `policy.path` holds: a `Policy`, whose network the trainer can use, or an `Agent`, which only acts."""

    label: str  # shown to people: what this is and where it came from
    conventions: Conventions
    chunk: int  # C: actions executed per observation
    history: int = 1  # observations that it sees: the present one, and `Observation.earlier`
    resizes_frames: bool = False  # whether it takes frames of any size, whatever size it was loaded for
    caveats: tuple[str, ...] = ()  # sentences that a run prints and its report shows

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Fill the empty `folder` so that it is a valid `policy.path`, losing nothing."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    def given(self) -> Mapping[str, Tensor]:
        """Return the weights that a run starts from, to be hashed. It is called before training changes them."""
        return self.state_dict()

    def processing(self) -> Mapping[str, object]:
        """Return, as JSON values, whatever else decides the actions, such as statistics. It is hashed too."""
        return {}

    def learned(self) -> Mapping[str, Tensor]:
        """Return the tensors that training changes. A checkpoint stores only these."""
        return self.trainable()

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require gradients, by name."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


class Policy(Model):
    """An encoder and one head, with the conversions on both sides of them. Derive from one of the heads.

    observation -> `encode` (frozen, kept) -> `condition` (trainable, once) -> context -> `forward` (the head)

    Exactly the trained parameters require gradients, and they are float32. The module stays in eval
    mode: dropout would make the learner score another distribution than the one that acted.
    """

    horizon: int  # H >= lead + C: actions predicted per observation
    width: int  # W: the head's action width; the first `conventions.action.size` coordinates are real
    feature_size: int
    lead: int = 0  # predicted actions that lie before the present, and are not executed
    reduced_precision: bool = False  # whether 16-bit arithmetic lies between observation and head output
    capturable: bool = False  # whether `forward` never waits for the device nor copies to it, as a CUDA graph needs
    shares_contexts: bool = False  # whether a denoising `forward` takes G samples in a row for each row of its context

    @abstractmethod
    def encode(self, observation: Observation) -> Batch:
        """Return the result of all work that depends on no trained weight. It runs once, without gradients.

        Apart from the batch axis, the shapes must be the same for all the tasks that the policy was loaded for.
        """

    def condition(self, encoded: Any) -> Batch:
        """Return the context: `encoded` after any trainable work that all calls of the head share."""
        return encoded

    @abstractmethod
    def features(self, context: Any) -> Tensor:
        """Return float32 `[B, feature_size]` of about unit scale, for a critic. No gradient flows through them."""

    @abstractmethod
    def to_env(self, actions: Tensor, context: Any) -> Tensor:
        """Convert the head's actions `[B, H, W]` to the environment's `[B, H, D]`."""

    @abstractmethod
    def from_env(self, actions: Tensor, context: Any) -> Tensor:
        """Convert the environment's actions `[B, H, D]` to the head's `[B, H, W]`, to learn from demonstrations."""

    def export(self, folder: Path) -> None:
        """Fill the empty `folder` so that the checkpoint's own library loads it too, with any adapters merged."""
        self.save(folder)

    def without_adapters(self) -> AbstractContextManager[None] | None:
        """Return a context manager that switches off the adapters which `export` merges, or None if it has none."""
        return None

    def augment(self, encoded: Any, generator: torch.Generator) -> Batch:
        """Return `encoded`, which is on the host, with any noise that helps to learn from few demonstrations."""
        return encoded

    def pictures(self, observation: Observation) -> dict[str, Tensor] | None:
        """Return the network's input images `[B, 3, H, W]` from 0 to 1 by camera key, for `doctor`, or None."""
        return None

    def normalise_state(self, state: Tensor) -> Tensor | None:
        """Return state vectors `[B, S]` on the host, normalised but not clipped, for `doctor`, or None."""
        return None

    @property
    def executed(self) -> slice:
        """The C of the H actions that the environment gets."""
        return slice(self.lead, self.lead + self.chunk)


class FlowPolicy(Policy):
    """A head that predicts the velocity ε − action at x_t = t·ε + (1 − t)·action: t = 1 is noise."""

    denoising_steps: int

    @abstractmethod
    def forward(self, context: Any, x: Tensor, time: Tensor) -> Tensor:
        """Return the float32 velocity `[B, H, W]` at `x` `[B, H, W]` and `time` `[B]`."""

    def velocities(self, context: Any, x: Tensor, time: Tensor) -> Tensor:
        """Return velocities `[B, G, H, W]` for G samples of each context, at `x` `[B, G, H, W]` and `time` `[B, G]`."""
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
        """Return the float32 `schedule.prediction` `[B, H, W]` at `x` `[B, H, W]` and the integer `level` `[B]`."""


class TokenPolicy(Policy):
    """A head that picks one of `bins` tokens for each coordinate, all at once or one after another."""

    bins: int

    @abstractmethod
    def forward(self, context: Any, tokens: Tensor) -> Tensor:
        """Return float32 logits `[B, H, W, bins]`. Each may depend on the `tokens` `[B, H, W]` before it."""

    def generate(self, context: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return tokens `[B, H, W]` and their logits. Each token is argmax(logits + `noise` `[B, H, W, bins]`).

        This default picks all tokens at once. An autoregressive head overrides it.
        """
        logits = self(context, torch.zeros(noise.shape[:3], dtype=torch.long, device=noise.device))
        return (logits + noise).argmax(dim=3), logits

    @abstractmethod
    def to_tokens(self, actions: Tensor) -> Tensor:
        """Convert the head's actions `[B, H, W]` to integers from 0 to `bins` − 1."""

    @abstractmethod
    def from_tokens(self, tokens: Tensor) -> Tensor:
        """Convert `tokens` to the head's actions `[B, H, W]`."""


class RegressionPolicy(Policy):
    """A head that gives the actions themselves."""

    @abstractmethod
    def forward(self, context: Any) -> Tensor:
        """Return float32 actions `[B, H, W]`, in the head's units."""


@dataclass(frozen=True)
class Memory:
    """An agent's state in one episode. The caller makes it when the episode starts, and drops it when that ends."""

    rng: np.random.Generator  # the only source of the episode's policy noise
    kept: dict["Agent", Any] = field(default_factory=dict)  # by agent, since one agent may wrap another


@dataclass(frozen=True)
class Overlap:
    """The remaining actions of the previous plan, which the next plan should continue smoothly."""

    actions: np.ndarray  # [N, D]: the environment's actions from the present observation on
    executed: int  # from 0 to N: how many of them will have been executed when the next plan arrives


Overlaps = Sequence[Overlap | None]


class Agent(Model):
    """A black box that only acts. It can be evaluated and served, and can be the base of `algo=residual`."""

    takes_overlaps: bool = False  # whether `plan` uses its `overlaps`
    queues_actions: bool = False  # whether its memory holds only queued actions, so that it can plan without it

    @abstractmethod
    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        """Return the environment's actions `[B, chunk, D]`. Keep any state in `memories[b].kept[self]`.

        If it raises, a server asks again row by row, with each memory's noise and entries restored. Within an entry,
        only the items of a list, deque or dict are restored.
        """

    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        """Return all the actions `[B, chunk or more, D]` that the agent predicts from the present on.

        It is called in place of `act`. In a row without an overlap, it must begin with the actions that `act` gives.
        """
        return self.act(observation, memories)

    def running_ahead(self, wrap: Callable[["Agent"], "Agent"]) -> "Agent":
        """Return this agent with `wrap` around its slow part, which a robot runs while earlier actions execute."""
        return wrap(self)


def require_open(model: Model, needed_by: str) -> Policy:
    """Return `model` if it is a `Policy`. Refuses an `Agent`, and names `needed_by` in the error."""
    if not isinstance(model, Policy):
        raise InputError(
            f"{needed_by} needs a policy's own network, and {model.label} is a black box. It works with `eval`, "
            "`collect`, `serve` and algo=residual. If it has a base/ folder, that is a policy.path too."
        )
    return model
