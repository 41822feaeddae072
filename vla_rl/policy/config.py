"""The settings that every policy shares, and the hooks by which a policy is loaded, pinned and exported."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from vla_rl.contracts import Conventions, Download, EnvSpec, InputError, Observation, bounded, require
from vla_rl.contracts.errors import MAX_STEPS
from vla_rl.hub import is_pinned, split_reference
from vla_rl.policy.base import Model, Policy, require_open
from vla_rl.policy.folder import Source, policy_kind
from vla_rl.policy.start_states import UNKNOWN, SeenStartStates

_MAX_DENOISING_STEPS = 10_000


class MissingConventions(InputError):
    """Another library's checkpoint does not say what its inputs and actions mean, and nothing can be assumed."""


@dataclass(frozen=True)
class Motion:
    """A demonstration without its frames. Of the `actions` `[T, D]`, row t was taken at row t of `observation`."""

    observation: Observation
    actions: np.ndarray
    conventions: Conventions | None = None  # how its dataset stores frames and state


@dataclass(frozen=True)
class Unstated:
    """What is known of a checkpoint's inputs where it stores no conventions."""

    cameras: tuple[str, ...]  # their keys, in the model's order
    state_size: int | None  # None: unknown


@dataclass
class PolicyConfig(ABC):
    """The `policy.*` settings. A kind of policy is a subclass, named by `policy._target_`."""

    why_no_sampler: ClassVar[str] = ""  # if it ignores `sampler.*`: the reason, with which those keys are refused

    path: str | None = None  # a folder, or OWNER/NAME[@REVISION] on the Hub; null: this kind's default
    chunk: int | None = bounded(None, ge=1, le=MAX_STEPS)  # actions executed per observation; null: the checkpoint's
    denoising_steps: int | None = bounded(None, ge=1, le=_MAX_DENOISING_STEPS)  # null: the checkpoint's

    def __post_init__(self) -> None:  # noqa: B027 - a subclass's own may call it
        """Refuse settings that contradict each other."""

    def unused_keys(self) -> dict[str, str]:
        """Return the reason for each key that has no effect under these settings. A user who sets one is refused."""
        return {}

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return values for keys that an older run's `stored` section lacks, where the default would change it."""
        return {}

    @classmethod
    def choice_for_path(cls, path: str) -> str:
        """Return the `policy=` choice that loads the folder or Hub repository `path`, judging by its files."""
        return policy_kind(path)

    @abstractmethod
    def load(self, spec: EnvSpec, device: torch.device) -> Model:
        """Return the policy on `device`, in eval mode. Refuses a checkpoint that does not fit `spec`."""

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        """Like `load`, but measure from `motions` any statistics that are absent or unfit. It is deterministic."""
        return require_open(self.load(spec, device), "sft")

    def downloads(self, spec: EnvSpec) -> tuple[Download, ...]:
        """Return what `load` would download, without downloading any weights."""
        found = ((source, source.repository()) for source in self.hub_sources(spec))
        return tuple(each for source, hub in found if hub for each in hub.downloads(source.what, source.files))

    def pinned(self, spec: EnvSpec) -> Self:
        """Return these settings with a commit on every Hub name, so that any process loads the same files."""
        return replace(self, **self.hub_pins(spec))

    def resolved(self, spec: EnvSpec, model: Model) -> dict[str, object]:
        """Return the settings that loading `model` has decided, such as a Hub name's commit. A run stores them."""
        settled = self.hub_pins(spec)
        parts = [part for part in model.modules() if isinstance(part, Policy)]
        if parts and getattr(self, "precision", None) == "auto":  # it follows the device, which may change
            reduced = any(weight.dtype == torch.bfloat16 for part in parts for weight in part.parameters())
            settled["precision"] = "bfloat16" if reduced else "float32"
        return settled

    @classmethod
    def resumed(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `stored` values that win over those `given` on resuming, where `resolved` decided them."""
        kept = {}
        for key in stored.keys() & given.keys():
            was, now = stored[key], given[key]
            if now is None:
                is_unresolved = is_pinned(was) or is_pinned(stored.get("path"))
            elif is_pinned(was):
                is_unresolved = not is_pinned(now) and split_reference(str(now))[0] == split_reference(was)[0]
            else:
                is_unresolved = (key, now) == ("precision", "auto")
            if is_unresolved:
                kept[key] = was
        return kept

    def for_export(self) -> Self:
        """Return the settings with which `export` loads the policy."""
        return self

    def place_export(self, written: Path, destination: Path) -> None:  # noqa: B027 - few formats name their own folder
        """Prepare the export in `written` for being moved to `destination`."""

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        """Return sentences on how the export at `path` would act differently in `spec` under its own library."""
        return ()

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        """Return everything that `load` reads which may be on the Hub. It may download small files to find out."""
        return ()

    def hub_pins(self, spec: EnvSpec) -> dict[str, Any]:
        """Return OWNER/NAME@COMMIT for each of the `hub_sources` that is on the Hub, by its setting's key."""
        return {source.key: hub.pinned for source in self.hub_sources(spec) if (hub := source.repository())}

    def unstated_inputs(self) -> Unstated | None:
        """Return the inputs of the checkpoint at `path` if it needs conventions, so that `doctor` can draft them."""
        return None

    def default_start_states(self) -> SeenStartStates:
        """Return the start states seen by the default checkpoint (a null `path`), to detect test leakage."""
        return UNKNOWN

    def choose_chunk(self, stored: int, horizon: int) -> int:
        """Return `policy.chunk`, or else the checkpoint's `stored` one. Refuses one that exceeds `horizon`."""
        chunk = self.chunk or stored
        require(chunk <= horizon, "policy.chunk", chunk, f"at most the {horizon} actions the policy predicts")
        return chunk
