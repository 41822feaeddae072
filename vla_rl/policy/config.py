"""The settings that every policy shares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from vla_rl.contracts import Conventions, Download, EnvSpec, InputError, Observation, bounded, require
from vla_rl.contracts.errors import MAX_STEPS
from vla_rl.hub import is_pinned, split_reference
from vla_rl.policy.base import Model, Policy, require_open
from vla_rl.policy.folder import Source
from vla_rl.policy.start_states import UNKNOWN, SeenStartStates

_MAX_DENOISING_STEPS = 10_000


class MissingConventions(InputError):
    """Another library's checkpoint does not say what its inputs and actions mean, and nothing can be assumed."""


@dataclass(frozen=True)
class Motion:
    """A demonstration without its pictures: `actions[t]` `[T, D]` was taken at row t of `observation`."""

    observation: Observation
    actions: np.ndarray
    conventions: Conventions | None = None  # how its dataset stores frames and state


@dataclass(frozen=True)
class Unstated:
    """All that another library's checkpoint tells of its inputs."""

    cameras: tuple[str, ...]  # their keys, in the model's order
    state_size: int | None  # None: unknown


@dataclass
class PolicyConfig(ABC):
    """The `policy.*` settings. A kind of policy is a subclass, named by `policy._target_`."""

    path: str | None = None  # a folder, or OWNER/NAME[@REVISION] on the Hub; null: this kind's default
    chunk: int | None = bounded(None, ge=1, le=MAX_STEPS)  # actions executed per observation; null: the checkpoint's
    denoising_steps: int | None = bounded(None, ge=1, le=_MAX_DENOISING_STEPS)  # null: the checkpoint's

    def __post_init__(self) -> None:  # noqa: B027 - a subclass's own may call it
        """Refuse settings that contradict each other."""

    @abstractmethod
    def load(self, spec: EnvSpec, device: torch.device) -> Model:
        """The policy on `device`, in eval mode. Refuses a checkpoint that does not fit `spec`."""

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        """As `load`, but statistics that are absent or do not fit `motions` are measured. It is deterministic."""
        return require_open(self.load(spec, device), "sft")

    def downloads(self, spec: EnvSpec) -> tuple[Download, ...]:
        """What `load` would fetch. It fetches no weights itself."""
        found = ((source, source.repository()) for source in self.hub_sources(spec))
        return tuple(each for source, hub in found if hub for each in hub.downloads(source.what, source.files))

    def pinned(self, spec: EnvSpec) -> Self:
        """These settings with a commit for every Hub name, so that any process loads the same files at any time."""
        return replace(self, **self.hub_pins(spec))

    def resolved(self, spec: EnvSpec, model: Model) -> dict[str, object]:
        """The settings that loading `model` has settled, such as a Hub name's commit. A run stores them."""
        settled = self.hub_pins(spec)
        parts = [part for part in model.modules() if isinstance(part, Policy)]
        if parts and getattr(self, "precision", None) == "auto":  # it follows the device, which may change
            reduced = any(weight.dtype == torch.bfloat16 for part in parts for weight in part.parameters())
            settled["precision"] = "bfloat16" if reduced else "float32"
        return settled

    @classmethod
    def resumed(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The values that a resumed run takes over those `given`: what `resolved` has settled stays settled."""
        kept = {}
        for key in stored.keys() & given.keys():
            was, now = stored[key], given[key]
            if now is None:
                is_open = is_pinned(was) or is_pinned(stored.get("path"))
            elif is_pinned(was):
                is_open = not is_pinned(now) and split_reference(str(now))[0] == split_reference(was)[0]
            else:
                is_open = (key, now) == ("precision", "auto")
            if is_open:
                kept[key] = was
        return kept

    def for_export(self) -> Self:
        """The settings under which `export` loads the policy."""
        return self

    def place_export(self, written: Path, destination: Path) -> None:  # noqa: B027 - few formats name their own folder
        """Prepare the export in `written` for being moved to `destination`."""

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        """How the checkpoint at `path` would act otherwise in `spec`, if its own library loaded it."""
        return ()

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        """All that `load` reads which may be on the Hub. To find that out, it may download small files."""
        return ()

    def hub_pins(self, spec: EnvSpec) -> dict[str, Any]:
        return {source.key: hub.pinned for source in self.hub_sources(spec) if (hub := source.repository())}

    def unstated_inputs(self) -> Unstated | None:
        """The inputs of the checkpoint at `path`, if it does not say what they mean and `conventions` could."""
        return None

    def default_start_states(self) -> SeenStartStates:
        """The start states that the policy has met which no `path` gives."""
        return UNKNOWN

    def choose_chunk(self, stored: int, horizon: int) -> int:
        chunk = self.chunk or stored
        require(chunk <= horizon, "policy.chunk", chunk, f"at most the {horizon} actions the policy predicts")
        return chunk
