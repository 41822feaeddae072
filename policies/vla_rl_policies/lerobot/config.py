"""The settings that LeRobot's families share, and the steps from those settings to a checked checkpoint.

Importing LeRobot takes over ten seconds and the weights are gigabytes, so every error that a checkpoint's small files
can reveal is raised before either is loaded.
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
from vla_rl_policies.config import BackboneConfig, unread_input_caveats, with_demonstrated_range
from vla_rl_policies.lerobot.checkpoint import ACTION, NORMALIZE, STATE, Family, LeRobotCheckpoint, LeRobotManifest
from vla_rl_policies.lerobot.compatibility import (
    ASSUMED_LIBERO,
    assume_conventions,
    check_compatible,
    dataset_conventions,
    env_conventions,
    no_cameras_error,
    unseen_suite_caveats,
    widen_padding,
    without_robot,
)
from vla_rl_policies.lerobot.statistics import (
    centred,
    demonstration_samples,
    is_base_model,
    measure_statistics,
    refit_statistics,
    with_statistics,
)

_LONGEST_DEFAULT_CHUNK = 10  # checkpoints often say 50, which is seconds of acting blind
_RANDOM_SPREAD = 0.3  # as a fraction of half the action range, so that most random actions lie inside it


@dataclass(frozen=True)
class LeRobotPlan:
    """All that is needed to build a policy, checked against `spec`. Its `caveats` hold for this run only."""

    checkpoint: LeRobotCheckpoint
    manifest: LeRobotManifest
    spec: EnvSpec
    caveats: tuple[str, ...]
    in_sft: bool = False
    new_robot: bool = False  # the checkpoint's weights may have another robot's sizes

    @property
    def state_size(self) -> int:
        return self.manifest.conventions.state_size(self.spec)


@dataclass
class LeRobotConfig(BackboneConfig):
    """A family sets `family` and implements `_build`. A tiny one also implements `_write_random_checkpoint`."""

    family: ClassVar[Family]
    tiny: ClassVar[bool] = False

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        self._require_extra()
        if defaults := self._defaults(spec):
            return replace(self, **defaults)._load(spec, device, motions)
        given = self._given_conventions()
        if given is not None:
            given.conversion(spec)
        if self.path is not None:
            return self._build(self._plan(self._find_to_load(self.path, spec, motions), given, spec, motions), device)
        conventions = given or (dataset_conventions(spec, motions) if motions else env_conventions(spec))
        if not conventions.cameras:
            raise no_cameras_error(self._choice)
        with tempfile.TemporaryDirectory() as folder:
            self._write_random_checkpoint(Path(folder), conventions, spec)
            checkpoint = replace(LeRobotCheckpoint.find(folder, self.family), source=None)
            plan = self._plan(checkpoint, conventions, spec, motions)
            if not (motions or given):
                plan = replace(plan, caveats=plan.caveats + unread_input_caveats(conventions, spec))
            return self._build(plan, device)

    @abstractmethod
    def _build(self, plan: LeRobotPlan, device: torch.device) -> Policy:
        """Build the policy. Open the tokenizer and the weights' header first, and import LeRobot only then."""

    @property
    def _choice(self) -> str:
        return f"policy={self.family.kind}_tiny" if self.tiny else f"policy={self.family.kind}"

    def _require_extra(self) -> None:
        require_extra("lerobot", self._choice, "lerobot", "transformers")

    def _defaults(self, spec: EnvSpec) -> dict[str, Any]:
        """The settings that select the default checkpoint, or none if another checkpoint is used."""
        if self.path is not None or self._generates_checkpoint():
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
        return checkpoint.sources() + self._extra_sources(checkpoint)

    def _extra_sources(self, checkpoint: LeRobotCheckpoint) -> tuple[Source, ...]:
        """The other repositories that `_build` reads, such as a tokenizer."""
        return ()

    def unstated_inputs(self) -> Unstated | None:
        if self.path is None or (checkpoint := LeRobotCheckpoint.find(self.path, self.family)).manifest:
            return None
        # A fine-tune keeps its base's shape of the state, and only its statistics show the true size.
        sizes = [values.numel() for values in checkpoint.preprocessor.statistics(NORMALIZE, STATE).values()]
        return Unstated(tuple(checkpoint.cameras), max(sizes, default=None))

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates() if self.tiny else UNKNOWN

    def _generates_checkpoint(self) -> bool:
        """Whether a random checkpoint is generated when `policy.path` is not given."""
        return self.tiny

    def _find(self, source: str, spec: EnvSpec) -> LeRobotCheckpoint:
        return LeRobotCheckpoint.find(source, self.family)

    def _find_to_load(self, source: str, spec: EnvSpec, motions: Sequence[Motion]) -> LeRobotCheckpoint:
        return self._find(source, spec)

    def _write_random_checkpoint(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        """Fill `folder` with a small random checkpoint that has no statistics."""
        raise NotImplementedError

    def _plan(
        self, checkpoint: LeRobotCheckpoint, given: Conventions | None, spec: EnvSpec, motions: Sequence[Motion]
    ) -> LeRobotPlan:
        """Check `checkpoint` against `spec`. `given` are the user's conventions, and `motions` the data of `sft`."""
        if motions and (self.new_robot or is_base_model(checkpoint)):
            return self._plan_new_robot(checkpoint, given, spec, motions)
        with self._suggest_new_robot(bool(motions)):
            manifest = self._resolve_manifest(checkpoint, given, spec)
            conventions = manifest.conventions
            conventions.conversion(spec)
            if is_base_model(checkpoint) and checkpoint.source is None:
                middle, half = conventions.action.scale
                size = conventions.state_size(spec)
                placeholders = {STATE: centred([0] * size, [1] * size), ACTION: centred(middle, _RANDOM_SPREAD * half)}
                checkpoint = with_statistics(checkpoint, conventions, placeholders)
            caveats = check_compatible(checkpoint, conventions, spec) + unseen_suite_caveats(checkpoint, spec)
        if motions:
            manifest = replace(manifest, conventions=with_demonstrated_range(conventions, spec))
            checkpoint, changes = refit_statistics(
                checkpoint, demonstration_samples(checkpoint, conventions, spec, motions)
            )
            caveats += changes
        return LeRobotPlan(
            checkpoint, manifest, spec, caveats + self._single_action_caveats(checkpoint, manifest), bool(motions)
        )

    def _plan_new_robot(
        self, checkpoint: LeRobotCheckpoint, given: Conventions | None, spec: EnvSpec, motions: Sequence[Motion]
    ) -> LeRobotPlan:
        """Keep only the checkpoint's weights and normalisation modes, and take the rest from the demonstrations."""
        conventions = given or dataset_conventions(
            spec, motions, checkpoint.cameras if checkpoint.fixed_cameras else ()
        )
        conventions = with_demonstrated_range(conventions, spec)
        manifest = self._resolve_manifest(checkpoint, conventions, spec)
        if not is_base_model(checkpoint):
            checkpoint = without_robot(checkpoint)
        checkpoint, caveats = widen_padding(checkpoint, conventions.state_size(spec), conventions.action.size)
        samples = demonstration_samples(checkpoint, conventions, spec, motions)
        checkpoint = with_statistics(
            checkpoint, conventions, {key: measure_statistics(each) for key, each in samples.items()}
        )
        caveats += (
            check_compatible(checkpoint, conventions, spec) + samples[STATE].outliers() + samples[ACTION].outliers()
        )
        return LeRobotPlan(
            checkpoint, manifest, spec, caveats + self._single_action_caveats(checkpoint, manifest), True, True
        )

    def _resolve_manifest(
        self, checkpoint: LeRobotCheckpoint, given: Conventions | None, spec: EnvSpec
    ) -> LeRobotManifest:
        """Take each value from the settings, else from the stored manifest, else from LeRobot's config."""
        config, family, stored = checkpoint.config, checkpoint.family, checkpoint.manifest
        if stored is None:
            conventions, caveats = (given, ()) if given else assume_conventions(checkpoint, spec)
            chunk = min(config["n_action_steps"], _LONGEST_DEFAULT_CHUNK)
            stored = LeRobotManifest(conventions, chunk, config[family.steps_key(config)], "auto", caveats)
        precision = stored.precision if self.precision == "auto" else self.precision
        return LeRobotManifest(
            conventions=given or self._as_trained(stored.conventions),
            chunk=self.choose_chunk(stored.chunk, checkpoint.horizon - family.lead(config)),
            denoising_steps=self.denoising_steps or stored.denoising_steps,
            # Rounding a trained backbone on the next load would undo much of its training.
            precision="float32" if self.train == "full" else precision,
            caveats=tuple(text for text in stored.caveats if not (given and text == ASSUMED_LIBERO)),
            old_lerobot=stored.old_lerobot,
            rounded_rotary=stored.rounded_rotary,
        )

    def _single_action_caveats(self, checkpoint: LeRobotCheckpoint, manifest: LeRobotManifest) -> tuple[str, ...]:
        """A caveat if the checkpoint predicts many actions but was saved to execute only one."""
        usual = min(checkpoint.horizon - checkpoint.family.lead(checkpoint.config), _LONGEST_DEFAULT_CHUNK)
        if self.chunk is not None or checkpoint.manifest is not None or manifest.chunk > 1 or usual == 1:
            return ()
        return (
            "The checkpoint's n_action_steps is 1, so every action costs an inference and is discounted by "
            f"algo.gamma. policy.chunk={usual} needs 1/{usual} of the time and memory; policy.chunk=1 confirms the "
            "present choice.",
        )
