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

from vla_rl.contracts import Conventions, EnvSpec, require_extra
from vla_rl.policy import UNKNOWN, Motion, Policy, SeenStartStates, Source, Unstated
from vla_rl_policies.backbone_config import BackboneConfig
from vla_rl_policies.fine_tuning import unread_inputs, with_demonstrated_range
from vla_rl_policies.lerobot.checkpoint import Checkpoint, Manifest
from vla_rl_policies.lerobot.family import Family
from vla_rl_policies.lerobot.fit import check_fit, no_cameras
from vla_rl_policies.lerobot.new_robot import dataset_conventions, widened, without_robot
from vla_rl_policies.lerobot.pipeline import ACTION, NORMALIZE, STATE
from vla_rl_policies.lerobot.settle import ASSUMED_LIBERO, foreign_conventions, own_conventions, unseen_suites
from vla_rl_policies.lerobot.statistics import centred, demonstrated, is_base, measure, refitted, with_statistics

_LONGEST_DEFAULT_CHUNK = 10  # checkpoints often say 50, which is seconds of acting blind
_RANDOM_SPREAD = 0.3  # of half the range, which keeps most random actions inside it


@dataclass(frozen=True)
class Plan:
    """A checkpoint that fits `spec`, and how it is to act. `caveats` hold for this run only."""

    checkpoint: Checkpoint
    manifest: Manifest
    spec: EnvSpec
    caveats: tuple[str, ...]
    in_sft: bool = False
    new_robot: bool = False  # the checkpoint's weights may have another robot's sizes

    @property
    def state_size(self) -> int:
        return self.manifest.conventions.state_size(self.spec)


@dataclass
class LeRobotConfig(BackboneConfig):
    """A family sets `family` and writes `_build`. Its `_tiny` choice also sets `tiny` and writes `_write_tiny`."""

    family: ClassVar[Family]
    tiny: ClassVar[bool] = False

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        self._require_extra()
        if defaults := self._defaults(spec):
            return replace(self, **defaults)._load(spec, device, motions)
        given = self._given()
        if given is not None:
            given.conversion(spec)
        if self.path is not None:
            return self._build(self._plan(self._find_to_load(self.path, spec, motions), given, spec, motions), device)
        conventions = given or (dataset_conventions(spec, motions) if motions else own_conventions(spec))
        if not conventions.cameras:
            raise no_cameras(f"policy={self.family.kind}{'_tiny' * self.tiny}")
        with tempfile.TemporaryDirectory() as folder:
            self._write_tiny(Path(folder), conventions, spec)
            checkpoint = replace(Checkpoint.find(folder, self.family), source=None)
            plan = self._plan(checkpoint, conventions, spec, motions)
            if not (motions or given):
                plan = replace(plan, caveats=plan.caveats + unread_inputs(conventions, spec))
            return self._build(plan, device)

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

    def hub_pins(self, spec: EnvSpec) -> dict[str, Any]:
        pins = super().hub_pins(spec)
        return self._defaults(spec) | pins

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        self._require_extra()
        if (path := self._defaults(spec).get("path", self.path)) is None:
            return ()
        checkpoint = self._find(path, spec)
        return checkpoint.sources() + self._named_by(checkpoint)

    def _named_by(self, checkpoint: Checkpoint) -> tuple[Source, ...]:
        """What `_build` reads beside the checkpoint."""
        return ()

    def unstated_inputs(self) -> Unstated | None:
        if self.path is None or (checkpoint := Checkpoint.find(self.path, self.family)).manifest:
            return None
        # A fine-tune keeps its base's shape of the state, and only its statistics show the true size.
        sizes = [values.numel() for values in checkpoint.preprocessor.statistics(NORMALIZE, STATE).values()]
        return Unstated(tuple(checkpoint.cameras), max(sizes, default=None))

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates() if self.tiny else UNKNOWN

    def _generates(self) -> bool:
        """Whether `_write_tiny` stands in for a `policy.path` that is not given."""
        return self.tiny

    def _find(self, source: str, spec: EnvSpec) -> Checkpoint:
        return Checkpoint.find(source, self.family)

    def _find_to_load(self, source: str, spec: EnvSpec, motions: Sequence[Motion]) -> Checkpoint:
        return self._find(source, spec)

    def _write_tiny(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        """Fill `folder` with a small random checkpoint that has no statistics."""
        raise NotImplementedError

    def _plan(
        self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec, motions: Sequence[Motion]
    ) -> Plan:
        if motions and (self.new_robot or is_base(checkpoint)):
            return self._plan_new_robot(checkpoint, given, spec, motions)
        with self._fitting(bool(motions)):
            manifest = self._settle(checkpoint, given, spec)
            conventions = manifest.conventions
            conventions.conversion(spec)
            if is_base(checkpoint) and checkpoint.source is None:
                (middle, half), size = conventions.action.scale, conventions.state_size(spec)
                invented = {STATE: centred([0] * size, [1] * size), ACTION: centred(middle, _RANDOM_SPREAD * half)}
                checkpoint = with_statistics(checkpoint, conventions, invented)
            caveats = check_fit(checkpoint, conventions, spec) + unseen_suites(checkpoint, spec)
        if motions:
            manifest = replace(manifest, conventions=with_demonstrated_range(conventions, spec))
            checkpoint, changes = refitted(checkpoint, demonstrated(checkpoint, conventions, spec, motions))
            caveats += changes
        return Plan(checkpoint, manifest, spec, caveats + self._single_actions(checkpoint, manifest), bool(motions))

    def _plan_new_robot(
        self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec, motions: Sequence[Motion]
    ) -> Plan:
        """Of the checkpoint, only the weights and the way of normalising are kept."""
        conventions = given or dataset_conventions(
            spec, motions, checkpoint.cameras if checkpoint.fixed_cameras else ()
        )
        conventions = with_demonstrated_range(conventions, spec)
        manifest = self._settle(checkpoint, conventions, spec)
        if not is_base(checkpoint):
            checkpoint = without_robot(checkpoint)
        checkpoint, caveats = widened(checkpoint, conventions.state_size(spec), conventions.action.size)
        shown = demonstrated(checkpoint, conventions, spec, motions)
        checkpoint = with_statistics(checkpoint, conventions, {key: measure(each) for key, each in shown.items()})
        caveats += check_fit(checkpoint, conventions, spec) + shown[STATE].outliers() + shown[ACTION].outliers()
        return Plan(checkpoint, manifest, spec, caveats + self._single_actions(checkpoint, manifest), True, True)

    def _settle(self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec) -> Manifest:
        """Each value from the settings, else from our manifest, else from LeRobot's config."""
        config, family, stored = checkpoint.config, checkpoint.family, checkpoint.manifest
        if stored is None:
            conventions, caveats = (given, ()) if given else foreign_conventions(checkpoint, spec)
            chunk = min(config["n_action_steps"], _LONGEST_DEFAULT_CHUNK)
            stored = Manifest(conventions, chunk, config[family.steps_key(config)], "auto", caveats)
        precision = stored.precision if self.precision == "auto" else self.precision
        return Manifest(
            conventions=given or self._as_trained(stored.conventions),
            chunk=self.choose_chunk(stored.chunk, checkpoint.horizon - family.lead(config)),
            denoising_steps=self.denoising_steps or stored.denoising_steps,
            # Rounding a trained backbone on the next load would undo much of its training.
            precision="float32" if self.train == "full" else precision,
            caveats=tuple(text for text in stored.caveats if not (given and text == ASSUMED_LIBERO)),
            old_lerobot=stored.old_lerobot,
            rounded_rotary=stored.rounded_rotary,
        )

    def _single_actions(self, checkpoint: Checkpoint, manifest: Manifest) -> tuple[str, ...]:
        """A caveat for a checkpoint that was saved to execute one of the many actions that it predicts."""
        usual = min(checkpoint.horizon - checkpoint.family.lead(checkpoint.config), _LONGEST_DEFAULT_CHUNK)
        if self.chunk is not None or checkpoint.manifest is not None or manifest.chunk > 1 or usual == 1:
            return ()
        return (
            "The checkpoint's n_action_steps is 1, so every action costs an inference and is discounted by "
            f"algo.gamma. policy.chunk={usual} needs 1/{usual} of the time and memory; policy.chunk=1 confirms the "
            "present choice.",
        )
