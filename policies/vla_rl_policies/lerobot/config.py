"""The settings that LeRobot's families share, and the way from them to a checked checkpoint.

Importing LeRobot takes over ten seconds and the weights are gigabytes, so all that a checkpoint's small
files can show to be wrong is refused before either.
"""

import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.contracts.errors import require, require_extra
from vla_rl.policy import Motion, Policy, PolicyConfig
from vla_rl.policy.config import Unstated
from vla_rl.policy.conventions import load_conventions
from vla_rl.policy.exposure import UNKNOWN, Exposure
from vla_rl.policy.folder import Source
from vla_rl_policies.lerobot.checkpoint import Checkpoint, Manifest
from vla_rl_policies.lerobot.family import Family
from vla_rl_policies.lerobot.fit import check_fit
from vla_rl_policies.lerobot.pipeline import ACTION, NORMALIZE, STATE
from vla_rl_policies.lerobot.settle import ASSUMED_LIBERO, foreign_conventions, own_conventions, unseen_suites
from vla_rl_policies.lerobot.statistics import centred, is_base, measure, with_statistics
from vla_rl_policies.precision import PRECISIONS

TRAINED = ("expert", "lora", "full")

_LONGEST_DEFAULT_CHUNK = 10  # checkpoints often say 50, which is seconds of acting blind
_RANDOM_ACTION_SPREAD = 0.3  # keeps most random actions inside [-1, 1]


@dataclass(frozen=True)
class Plan:
    """A checkpoint that fits `spec`, and how it is to act. `caveats` hold for this run only."""

    checkpoint: Checkpoint
    manifest: Manifest
    spec: EnvSpec
    caveats: tuple[str, ...]

    @property
    def state_size(self) -> int:
        return self.manifest.conventions.state_size(self.spec)


@dataclass
class LeRobotConfig(PolicyConfig):
    """A family sets `family` and writes `_build`. Its `_tiny` choice also sets `tiny` and writes `_write_tiny`."""

    family: ClassVar[Family]
    tiny: ClassVar[bool] = False

    conventions: str | None = None  # "libero", "droid", or a YAML or JSON file; null: the checkpoint's
    precision: str = "auto"  # of the frozen backbone: auto, float32 or bfloat16
    train: str = "expert"  # the head alone, the head and adapters in the backbone (lora), or everything (full)
    lora_rank: int | None = None  # null: that of the checkpoint's adapters, else 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.precision in PRECISIONS, "policy.precision", self.precision, " or ".join(PRECISIONS))
        require(self.train in TRAINED, "policy.train", self.train, " or ".join(TRAINED))
        require(self.lora_rank is None or self.lora_rank > 0, "policy.lora_rank", self.lora_rank, "at least 1")

    def load(self, spec: EnvSpec, device: torch.device) -> Policy:
        return self.load_for_sft(spec, device, ())

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        family = self.family
        self._require_extra()
        if defaults := self._defaults(spec):
            return replace(self, **defaults).load_for_sft(spec, device, motions)
        given = None if self.conventions is None else load_conventions(self.conventions)
        if given is not None:
            given.check(spec)
        if self.path is None:
            with tempfile.TemporaryDirectory() as folder:
                conventions = given or own_conventions(spec)
                self._write_tiny(Path(folder), conventions, spec)
                checkpoint = replace(Checkpoint.find(folder, family), source=None)
                return self._build(self._plan(checkpoint, conventions, spec, motions), device)
        return self._build(self._plan(self._find(self.path, spec), given, spec, motions), device)

    @abstractmethod
    def _build(self, plan: Plan, device: torch.device) -> Policy:
        """Open the tokenizer and the weights' header first, and import LeRobot only then."""

    def _require_extra(self) -> None:
        require_extra("lerobot", f"policy={self.family.kind}{'_tiny' * self.tiny}", "lerobot", "transformers")

    def _defaults(self, spec: EnvSpec) -> dict[str, Any]:
        """The settings that stand for the default checkpoint, if it is used. Any other keeps its own way of acting."""
        if self.path is not None or self._generates():
            return {}
        default = self.family.default(spec)
        steps = self.denoising_steps or default.denoising_steps
        return {"path": default.name, "chunk": self.chunk or default.chunk, "denoising_steps": steps}

    def _pins(self, spec: EnvSpec) -> dict[str, Any]:
        pins = super()._pins(spec)
        return self._defaults(spec) | pins

    def _sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        self._require_extra()
        if (path := self._defaults(spec).get("path", self.path)) is None:
            return ()
        checkpoint = self._find(path, spec)
        return checkpoint.sources() + self._named_by(checkpoint)

    def _named_by(self, checkpoint: Checkpoint) -> tuple[Source, ...]:
        """What `_build` reads beside the checkpoint."""
        return ()

    def _unstated(self) -> Unstated | None:
        if self.path is None or (checkpoint := Checkpoint.find(self.path, self.family)).manifest:
            return None
        # A fine-tune keeps its base's shape of the state, and only its statistics show the true size.
        measured = checkpoint.preprocessor.tensors.get(NORMALIZE, {})
        sizes = [values.numel() for name, values in measured.items() if name.rpartition(".")[0] == STATE]
        return Unstated(tuple(checkpoint.cameras), max(sizes, default=None))

    def _default_exposure(self) -> Exposure:
        return Exposure() if self.tiny else UNKNOWN

    def _generates(self) -> bool:
        """Whether `_write_tiny` stands in for a `policy.path` that is not given."""
        return self.tiny

    def _find(self, source: str, spec: EnvSpec) -> Checkpoint:
        return Checkpoint.find(source, self.family)

    def _write_tiny(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        """Fill `folder` with a small random checkpoint that has no statistics."""
        raise NotImplementedError

    def _plan(
        self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec, motions: Sequence[Motion]
    ) -> Plan:
        manifest = self._settle(checkpoint, given, spec)
        conventions = manifest.conventions
        conventions.check(spec)
        if is_base(checkpoint) and motions:
            checkpoint = with_statistics(checkpoint, conventions, measure(checkpoint, conventions, motions))
        elif is_base(checkpoint) and checkpoint.source is None:
            sizes = {STATE: (conventions.state_size(spec), 1.0), ACTION: (spec.action.size, _RANDOM_ACTION_SPREAD)}
            invented = {key: centred([0.0] * size, [spread] * size) for key, (size, spread) in sizes.items()}
            checkpoint = with_statistics(checkpoint, conventions, invented)
        caveats = check_fit(checkpoint, conventions, spec) + unseen_suites(checkpoint, spec)
        if self.chunk is None and checkpoint.manifest is None and manifest.chunk == 1:
            caveats += _single_actions(checkpoint)
        return Plan(checkpoint, manifest, spec, caveats)

    def _settle(self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec) -> Manifest:
        """Each value from the settings, else from our manifest, else from LeRobot's config."""
        config, family, stored = checkpoint.config, checkpoint.family, checkpoint.manifest
        if stored is None:
            conventions, caveats = (given, ()) if given else foreign_conventions(checkpoint, spec)
            chunk = min(config["n_action_steps"], _LONGEST_DEFAULT_CHUNK)
            stored = Manifest(conventions, chunk, config[family.steps_key(config)], "auto", caveats)
        precision = stored.precision if self.precision == "auto" else self.precision
        return Manifest(
            conventions=given or stored.conventions,
            chunk=self.choose_chunk(stored.chunk, checkpoint.horizon - family.lead(config)),
            denoising_steps=self.denoising_steps or stored.denoising_steps,
            # Rounding a trained backbone on the next load would undo much of its training.
            precision="float32" if self.train == "full" else precision,
            caveats=tuple(text for text in stored.caveats if not (given and text == ASSUMED_LIBERO)),
            old_lerobot=stored.old_lerobot,
        )


def _single_actions(checkpoint: Checkpoint) -> tuple[str, ...]:
    """A caveat for a checkpoint that was saved to execute one of the many actions that it predicts."""
    usual = min(checkpoint.horizon - checkpoint.family.lead(checkpoint.config), _LONGEST_DEFAULT_CHUNK)
    if usual == 1:
        return ()
    return (
        "The checkpoint's n_action_steps is 1, so every action costs an inference and is discounted by algo.gamma. "
        f"policy.chunk={usual} needs 1/{usual} of the time and memory; policy.chunk=1 confirms the present choice.",
    )
