"""The settings of `policy=smolvla` and `policy=smolvla_tiny`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from vla_rl.contracts import Conventions, EnvSpec, InputError, require
from vla_rl.policy import Policy, Source
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, Family, LeRobotCheckpoint
from vla_rl_policies.lerobot.config import LeRobotConfig, LeRobotPlan
from vla_rl_policies.lerobot.tokenizer import TOKENIZER_FILES, find_tokenizer, tokenizer_source
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.smolvla.checkpoint import (
    ADVICE,
    COPY,
    DEFAULT_VLM,
    FILES,
    VLMFiles,
    find_vlm_weights,
    vlm_source,
    write_fresh_checkpoint,
    write_tiny_checkpoint,
)

SMOLVLA = Family("smolvla", steps_keys=("num_steps",), prompt_steps=("smolvla_new_line_processor",))


@dataclass
class SmolVLAConfig(LeRobotConfig):
    """A SmolVLA checkpoint in LeRobot's layout, or a SmolVLM2 with a fresh expert."""

    family: ClassVar[Family] = SMOLVLA

    vlm: str | None = None  # a SmolVLM2 folder or Hub name; without `path`, its weights are the start
    tokenizer: str | None = None  # a folder or a Hub name; null: the checkpoint's own copy, else that of `vlm`

    def place_export(self, written: Path, destination: Path) -> None:
        """Point the config at the export's copy of the VLM by its full path, as LeRobot reads no relative one."""
        checkpoint = LeRobotCheckpoint.find(str(written), self.family)
        if checkpoint.config.get("vlm_model_name") != COPY:
            config = checkpoint.config | {"vlm_model_name": str(destination / COPY)}
            replace(checkpoint, config=config).write_config(written)

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        return (
            f"LeRobot keeps the expert in float32 by the export's own {COPY}/ folder. Wherever it does not find that, "
            f"as after a move, give it --policy.vlm_model_name=EXPORT/{COPY}.",
        )

    def _defaults(self, spec: EnvSpec) -> dict[str, Any]:
        if self.path is None and not self._generates_checkpoint():
            raise InputError(
                f"policy=smolvla has no default checkpoint. {self.family.advice} "
                f"To start a fresh expert on a pretrained VLM, give policy.vlm={DEFAULT_VLM}."
            )
        return {}

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        sources = super().hub_sources(spec)
        if self.path is None and self.vlm is not None:
            sources += (Source("vlm", "the VLM", self.vlm, (*FILES, *TOKENIZER_FILES, WEIGHTS), ADVICE),)
            if self.tokenizer is not None:
                sources += (Source("tokenizer", "the tokenizer", self.tokenizer, TOKENIZER_FILES),)
        return sources

    def _extra_sources(self, checkpoint: LeRobotCheckpoint) -> tuple[Source, ...]:
        return vlm_source(checkpoint, self.vlm), tokenizer_source(self.tokenizer, checkpoint, self.vlm)

    def _generates_checkpoint(self) -> bool:
        return self.tiny or self.vlm is not None

    def _write_random_checkpoint(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        write_fresh_checkpoint(folder, str(self.vlm), conventions, spec)

    def _build(self, plan: LeRobotPlan, device: torch.device) -> Policy:
        checkpoint = plan.checkpoint
        if checkpoint.config.get("adapt_to_pi_aloha"):
            raise InputError(
                f"{checkpoint.name} sets adapt_to_pi_aloha, which turns ALOHA's joints and which vla-rl cannot "
                "train through. Choose a policy.path= that was trained without it."
            )
        vlm = VLMFiles.find(vlm_source(checkpoint, self.vlm).path)
        tokenizer = find_tokenizer(self.tokenizer, checkpoint, self.vlm)
        weights = vlm_weights = None
        if checkpoint.source is not None:
            weights = WeightsFile.from_plan(plan)
        elif self.vlm is not None:
            vlm_weights = find_vlm_weights(self.vlm, checkpoint.config["num_vlm_layers"])
        # LeRobot would download the VLM's weights, for the checkpoint's own to overwrite.
        plan = replace(plan, checkpoint=replace(checkpoint, config=checkpoint.config | {"load_vlm_weights": False}))

        from vla_rl_policies.smolvla.policy import ModelFiles, load_policy

        return load_policy(plan, ModelFiles(vlm, tokenizer, weights, vlm_weights), self.train, self.lora_rank, device)


@dataclass
class SmolVLATinyConfig(SmolVLAConfig):
    """SmolVLA's code on small random weights, to try a setup without a download or a GPU."""

    tiny: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.vlm is None, "policy.vlm", self.vlm, "null for smolvla_tiny. Use policy=smolvla")

    def _find(self, source: str, spec: EnvSpec) -> LeRobotCheckpoint:
        checkpoint = super()._find(source, spec)
        if checkpoint.config.get("vlm_model_name") != COPY:
            raise InputError(f"{source} holds a full-size SmolVLA, not smolvla_tiny. Use policy=smolvla.")
        return checkpoint

    def _write_random_checkpoint(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        write_tiny_checkpoint(folder, conventions, spec)
