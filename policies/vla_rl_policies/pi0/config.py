"""The settings of `policy=pi0`, `policy=pi05` and their `_tiny` forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from vla_rl.contracts import MAX_WIDTH, Conventions, EnvSpec, InputError, bounded, require
from vla_rl.policy import FlowPolicy, Motion, Source, Unstated
from vla_rl_policies.lerobot.checkpoint import NORMALIZE, Family, LeRobotCheckpoint, LeRobotManifest, find_small_files
from vla_rl_policies.lerobot.compatibility import env_conventions
from vla_rl_policies.lerobot.config import LeRobotConfig, LeRobotPlan
from vla_rl_policies.lerobot.statistics import is_base_model
from vla_rl_policies.lerobot.tokenizer import find_tokenizer, tokenizer_source
from vla_rl_policies.pi0.checkpoint import (
    LEROBOT_NAME,
    PI0,
    PI05,
    UNKNOWN_VERSION,
    PiSizes,
    input_differences,
    open_weights,
    trained_by_old_lerobot,
)
from vla_rl_policies.pi0.openpi_checkpoint import (
    CAMERAS,
    NONE,
    OpenpiCheckpoint,
    OpenpiSettings,
    is_openpi,
    read_openpi,
)

_MEMORIES = ("use_visual_memory", "use_proprioceptive_memory")


@dataclass
class Pi0Config(LeRobotConfig):
    """A π0 checkpoint from LeRobot or openpi."""

    family: ClassVar[Family] = PI0

    tokenizer: str | None = None  # a folder or a Hub name; null: the checkpoint's
    old_lerobot: bool | None = None  # whether LeRobot up to 0.4.4 trained it; null: as saved, else as its files show
    # What openpi keeps in its training code, not in a checkpoint. null: as saved, else as for LIBERO.
    openpi_statistics: str | None = None  # the norm_stats.json within the checkpoint, or "none"
    openpi_horizon: int | None = bounded(None, ge=1, le=MAX_WIDTH)  # its action_horizon
    openpi_relative: list[int] | None = None  # the action coordinates that its DeltaActions made relative

    def unused_keys(self) -> dict[str, str]:
        measured = {"openpi_statistics": "policy.new_robot measures the statistics"} if self.new_robot else {}
        return super().unused_keys() | measured

    @classmethod
    def resumed(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        kept = super().resumed(stored, given)
        if "old_lerobot" not in stored and given.get("old_lerobot") is None:
            # A run whose settings lack the key began with today's inputs, and by default from LeRobot's checkpoint.
            kept["old_lerobot"] = False
            if given.get("path") is None and not cls.tiny:
                kept["path"] = LEROBOT_NAME.format(kind=cls.family.kind)
        return kept

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        checkpoint = self._find(str(self.path), spec)
        manifest, caveats = checkpoint.manifest, []
        assert manifest is not None
        if manifest.old_lerobot and (found := input_differences(checkpoint, manifest.conventions, spec)):
            caveats.append(
                f"The policy expects the inputs of LeRobot 0.4.4. Since 0.5.0, LeRobot {' and '.join(found)}, "
                "so it acts otherwise there. vla-rl loads it as it was trained."
            )
        if manifest.rounded_rotary:
            caveats.append(
                "config.json now says float32, since bfloat16 would round away a small update. LeRobot then no longer "
                "rounds its rotary frequencies either, so its actions differ a little from those here."
            )
        if isinstance(checkpoint, OpenpiCheckpoint):
            caveats += checkpoint.export_caveats(manifest)
        return tuple(caveats)

    def _extra_sources(self, checkpoint: LeRobotCheckpoint) -> tuple[Source, ...]:
        return (tokenizer_source(self.tokenizer, checkpoint),)

    def _openpi_training(self) -> OpenpiSettings:
        return OpenpiSettings(self.openpi_statistics, self.openpi_horizon, self.openpi_relative, state_in_prompt=None)

    def _find(self, source: str, spec: EnvSpec) -> LeRobotCheckpoint:
        folder, training = find_small_files(source, self.family), self._openpi_training()
        if self.tiny and PiSizes.read(folder) is None:
            raise InputError(f"{source} holds a full-size model. Use policy={self.family.kind}.")
        if is_openpi(folder):
            require(not self.old_lerobot, "policy.old_lerobot", "true", f"null, since {source} is in openpi's layout")
            given = self._given_conventions()
            if self.new_robot:  # `_plan` replaces these placeholder conventions with the demonstrations'
                training = replace(training, statistics=NONE, relative=training.relative or [])
                given = given or env_conventions(spec)
            return read_openpi(self.family, source, folder, training, given, spec)
        if training != OpenpiSettings():
            raise InputError(f"{source} is in LeRobot's layout, which needs no policy.openpi_* setting. Leave it out.")
        checkpoint = super()._find(source, spec)
        if memories := [key for key in _MEMORIES if checkpoint.config.get(key)]:
            raise InputError(
                f"{source} sets {memories[0]}. vla-rl runs π0.5 on one observation; use such a checkpoint."
            )
        return checkpoint

    def _find_to_load(self, source: str, spec: EnvSpec, motions: Sequence[Motion]) -> LeRobotCheckpoint:
        """Like `_find`, but an openpi checkpoint is checked as it is read, so its errors may suggest `new_robot`."""
        with self._suggest_new_robot(bool(motions) and is_openpi(find_small_files(source, self.family))):
            return self._find(source, spec)

    def unstated_inputs(self) -> Unstated | None:
        if self.path is None or not is_openpi(folder := find_small_files(self.path, self.family)):
            return super().unstated_inputs()
        return None if LeRobotManifest.read(folder) else Unstated(CAMERAS, None)

    def _plan(
        self, checkpoint: LeRobotCheckpoint, given: Conventions | None, spec: EnvSpec, motions: Sequence[Motion]
    ) -> LeRobotPlan:
        if checkpoint.manifest and checkpoint.manifest.rounded_rotary:
            checkpoint = replace(checkpoint, config=checkpoint.config | {"dtype": "bfloat16"})
        if not isinstance(checkpoint, OpenpiCheckpoint):
            return self._with_lerobot_version(super()._plan(checkpoint, given, spec, motions), checkpoint)
        if is_base_model(checkpoint) and not motions:
            raise InputError(
                f"{checkpoint.name} has no norm_stats.json in use. Copy the assets/ folder of the JAX checkpoint "
                "into it. A base model has no statistics for your robot: fine-tune it with `vla-rl sft` first."
            )
        plan = super()._plan(checkpoint, given, spec, motions)
        if checkpoint.norm_stats and (measured := plan.checkpoint.preprocessor) is not checkpoint.preprocessor:
            norm_stats = checkpoint.norm_stats.updated(measured.tensors[NORMALIZE])
            plan = replace(plan, checkpoint=replace(plan.checkpoint, norm_stats=norm_stats))  # type: ignore[call-arg]
        return replace(plan, caveats=checkpoint.caveats + plan.caveats)

    def _with_lerobot_version(self, plan: LeRobotPlan, stored: LeRobotCheckpoint) -> LeRobotPlan:
        """Set `old_lerobot` from the settings, else from the stored manifest, else from the files of `stored`."""
        manifest, checkpoint = plan.manifest, plan.checkpoint
        if self.old_lerobot is not None:
            caveats = tuple(text for text in manifest.caveats if text != UNKNOWN_VERSION)
            manifest = replace(manifest, old_lerobot=self.old_lerobot, caveats=caveats)
        elif stored.manifest is None:
            if (old := trained_by_old_lerobot(stored)) is not None:
                manifest = replace(manifest, old_lerobot=old)
            elif input_differences(checkpoint, manifest.conventions, plan.spec):
                manifest = replace(manifest, caveats=(*manifest.caveats, UNKNOWN_VERSION))
        if manifest.old_lerobot:
            checkpoint = replace(checkpoint, prompt_state_size=checkpoint.config["max_state_dim"])
        return replace(plan, manifest=manifest, checkpoint=checkpoint)

    def _build(self, plan: LeRobotPlan, device: torch.device) -> FlowPolicy:
        tokenizer = find_tokenizer(self.tokenizer, plan.checkpoint)
        weights = open_weights(plan)

        from vla_rl_policies.pi0.policy import load_policy

        return load_policy(plan, weights, tokenizer, device, self.train, self.lora_rank)

    def _write_random_checkpoint(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        from vla_rl_policies.pi0.random_checkpoint import write_tiny_checkpoint

        write_tiny_checkpoint(folder, self.family.kind, conventions, spec, horizon=self.chunk)


@dataclass
class Pi05Config(Pi0Config):
    """A π0.5 checkpoint from LeRobot or openpi."""

    family: ClassVar[Family] = PI05

    openpi_state_in_prompt: bool | None = None  # its discrete_state_input

    def _openpi_training(self) -> OpenpiSettings:
        return replace(super()._openpi_training(), state_in_prompt=self.openpi_state_in_prompt)


@dataclass
class Pi0TinyConfig(Pi0Config):
    """π0's code on small random weights, to try a setup without a download or a GPU."""

    tiny: ClassVar[bool] = True


@dataclass
class Pi05TinyConfig(Pi05Config):
    """π0.5's code on small random weights."""

    tiny: ClassVar[bool] = True
