"""The policy contract. A policy holds no RL code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.contracts import Conventions, InputError, Observation
from vla_rl.policy.batch import Batch


class Model(nn.Module, ABC):
    """Whatever a `policy.path` holds: a `Policy`, whose head is open to the trainer, or an `Agent`, which only acts."""

    label: str  # for people: what this is and where it came from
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
        """The weights that a run is given to start from, while it has not changed them."""
        return self.state_dict()

    def processing(self) -> Mapping[str, object]:
        """As JSON, all else that decides its actions, such as statistics outside `state_dict`. It joins its hash."""
        return {}

    def learned(self) -> Mapping[str, Tensor]:
        """All that training changes, and so all that a checkpoint holds of it."""
        return self.trainable()

    def trainable(self) -> dict[str, nn.Parameter]:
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

    @abstractmethod
    def encode(self, observation: Observation) -> Batch:
        """All the work that depends on no trained weight, done once per observation and without gradients.

        The shapes, but for the batch axis, are the same for all the tasks that the policy was loaded for.
        """

    def condition(self, encoded: Any) -> Batch:
        """The context: `encoded` after the trainable work that all calls of the head share, if there is any."""
        return encoded

    @abstractmethod
    def features(self, context: Any) -> Tensor:
        """float32 `[B, feature_size]` of about unit scale, for a critic. No gradient is taken through them."""

    @abstractmethod
    def to_env(self, actions: Tensor, context: Any) -> Tensor:
        """The head's actions `[B, H, W]` as the environment's `[B, H, D]`."""

    @abstractmethod
    def from_env(self, actions: Tensor, context: Any) -> Tensor:
        """The inverse of `to_env`, for learning from demonstrations."""

    def export(self, folder: Path) -> None:
        """Fill the empty `folder` so that the model's home library loads it too, with any adapters merged."""
        self.save(folder)

    def without_adapters(self) -> AbstractContextManager[None] | None:
        """A context in which it acts without the adapters that `export` merges. None: it has none."""
        return None

    def augment(self, encoded: Any, generator: torch.Generator) -> Batch:
        """`encoded` (on the host) with whatever noise helps this head to learn from few demonstrations."""
        return encoded

    def pictures(self, observation: Observation) -> dict[str, Tensor] | None:
        """For `doctor`: `[B, 3, H, W]` by camera key as the network gets them, with black at 0 and white at 1."""
        return None

    def normalise_state(self, state: Tensor) -> Tensor | None:
        """For `doctor`: state vectors `[B, S]` on the host in the units of its statistics, before any clipping."""
        return None

    @property
    def executed(self) -> slice:
        """The C of the H actions that the environment gets."""
        return slice(self.lead, self.lead + self.chunk)


def require_open(model: Model, needed_by: str) -> Policy:
    if not isinstance(model, Policy):
        raise InputError(
            f"{needed_by} needs a policy's own network, and {model.label} is a black box. It works with `eval`, "
            "`collect`, `serve` and algo=residual. If it has a base/ folder, that is a policy.path too."
        )
    return model
