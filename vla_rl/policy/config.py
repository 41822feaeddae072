"""The settings that every policy shares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vla_rl.contracts import EnvSpec, Observation
from vla_rl.contracts.downloads import Download
from vla_rl.contracts.errors import require
from vla_rl.policy.base import Model, Policy, require_open
from vla_rl.policy.exposure import UNKNOWN, Exposure


@dataclass(frozen=True)
class Motion:
    """A demonstration without its pictures: `actions[t]` `[T, D]` was taken at row t of `observation`."""

    observation: Observation
    actions: np.ndarray


@dataclass(frozen=True)
class Unstated:
    """All that another library's checkpoint tells of its inputs."""

    cameras: tuple[str, ...]  # their keys, in the model's order
    state_size: int | None  # None: unknown


@dataclass
class PolicyConfig(ABC):
    """The `policy.*` settings. A kind of policy is a subclass, named by `policy._target_`."""

    path: str | None = None  # a folder or a Hub name; null: this kind's default
    chunk: int | None = None  # actions executed per observation; null: the checkpoint's
    denoising_steps: int | None = None  # null: the checkpoint's

    def __post_init__(self) -> None:
        for key, value in (("chunk", self.chunk), ("denoising_steps", self.denoising_steps)):
            require(value is None or value > 0, f"policy.{key}", value, "at least 1")

    @abstractmethod
    def load(self, spec: EnvSpec, device: torch.device) -> Model:
        """The policy on `device`, in eval mode. Refuses a checkpoint that does not fit `spec`."""

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        """As `load`, but a checkpoint that has no normalisation statistics yet takes those of `motions`."""
        return require_open(self.load(spec, device), "sft")

    def downloads(self, spec: EnvSpec) -> tuple[Download, ...]:
        """What `load` would fetch. It fetches no weights itself."""
        return ()

    def resolved(self, spec: EnvSpec, model: Model) -> dict[str, object]:
        """The settings that loading `model` has settled, such as a Hub name's commit. A run stores them."""
        return {}

    def _unstated(self) -> Unstated | None:
        """The inputs of the checkpoint at `path`, if it does not say what they mean and `conventions` could."""
        return None

    def _default_exposure(self) -> Exposure:
        """The start states that the policy has met which no `path` gives."""
        return UNKNOWN

    def choose_chunk(self, stored: int, horizon: int) -> int:
        chunk = self.chunk or stored
        require(chunk <= horizon, "policy.chunk", chunk, f"at most the {horizon} actions the policy predicts")
        return chunk
