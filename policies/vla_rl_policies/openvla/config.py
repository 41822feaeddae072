"""The settings of `policy=openvla`, `openvla_oft`, `openvla_oft_l1` and their `_tiny` forms.

The weights are 15 GB, so every error that a checkpoint's small files can reveal is raised before they are downloaded,
and before transformers is imported.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch

from vla_rl.contracts import Camera, Conventions, EnvSpec, InputError, bounded, require, require_extra
from vla_rl.policy import PRESETS, Motion, Policy, SeenStartStates, Source, Unstated, load_conventions
from vla_rl_policies.config import BackboneConfig, TrainedPart, arm_state
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.openvla.checkpoint import (
    BIDIRECTIONAL,
    CAUSAL,
    L1,
    PARALLEL,
    PROPRIO,
    SEQUENTIAL,
    OpenVLACheckpoint,
    OpenVLAManifest,
    shard_names,
)
from vla_rl_policies.openvla.plan import (
    ASSUMED_ATTENTION,
    ASSUMED_CONVENTIONS,
    OFT_HORIZON,
    assume_manifest,
    dataset_conventions,
    default_path,
    make_plan,
    needs_new_head,
    read_conventions,
)
from vla_rl_policies.openvla.statistics import choose_dataset

_MAX_HORIZON = 1024

_CAVEAT = "This OpenVLA started from small random weights. It tries the code; its scores say nothing about OpenVLA."


@dataclass
class OpenVLAConfig(BackboneConfig):
    """OpenVLA, which gives one action token by token."""

    kind: ClassVar[str] = SEQUENTIAL
    tiny: ClassVar[bool] = False

    statistics: str | None = None  # the dataset whose statistics scale actions; null: the suite's, or the only one
    # The share of a frame's area that is kept; null: the checkpoint's, else 0.9.
    crop: float | None = bounded(None, gt=0, le=1)
    train: TrainedPart = "lora"  # expert: the head; lora: and adapters on Llama; full: everything

    def __post_init__(self) -> None:
        steps = self.denoising_steps
        require(steps is None, "policy.denoising_steps", steps, f"null, since {self.kind} does not denoise")

    def unused_keys(self) -> dict[str, str]:
        measured = {"statistics": "policy.new_robot measures the statistics"} if self.new_robot else {}
        return super().unused_keys() | measured

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        checkpoint = OpenVLACheckpoint.find(str(self.path), self.kind, for_sft=False)
        manifest = checkpoint.manifest
        assert manifest is not None
        dataset = choose_dataset(checkpoint, manifest.statistics, spec.suite)
        names = manifest.conventions.action.names
        caveats = [
            "OpenVLA's scripts pass torch_dtype=torch.bfloat16, which can erase a small update. Pass torch.float32, "
            "for the inputs too.",
            f"Give it unnorm_key={dataset} from dataset_statistics.json and frames cropped to {manifest.crop:g} of "
            f"their area, and execute {manifest.chunk} of its {manifest.horizon} actions.",
        ]
        if grippers := [names[index] for index in manifest.two_state_grippers]:
            caveats.append(f"It gives {', '.join(grippers)} as an opening: above 0.5 is open. All else is as taught.")
        return tuple(caveats)

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        self._require_extra()
        source = self.path or default_path(self.kind, spec)
        return self._open(OpenVLACheckpoint.find(source, self.kind, for_sft=bool(motions)), spec, device, motions)

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        self._require_extra()
        if self.path is None and self.tiny:
            return ()
        checkpoint = OpenVLACheckpoint.find(self.path or default_path(self.kind, spec), self.kind, for_sft=True)
        return checkpoint.sources([*(() if checkpoint.base else shard_names(checkpoint)), ADAPTERS])

    def unstated_inputs(self) -> Unstated | None:
        if self.path is None or (checkpoint := OpenVLACheckpoint.find(self.path, self.kind, for_sft=False)).manifest:
            return None
        proprio = any(file.startswith(PROPRIO) for file in checkpoint.files)  # OFT has both that and a wrist camera
        return Unstated(("image", "wrist_image"), None) if proprio else Unstated(("image",), 0)

    def _require_extra(self) -> None:
        require_extra("openvla", f"policy={self.kind}", "transformers", "timm", "peft")

    def _open(
        self, checkpoint: OpenVLACheckpoint, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]
    ) -> Policy:
        is_base = needs_new_head(checkpoint, self.kind) or not choose_dataset(checkpoint, self.statistics, spec.suite)
        stored = checkpoint.manifest
        new_robot = bool(motions) and (self.new_robot or (is_base and not (stored and stored.statistics)))
        given = None
        if self.conventions:
            given = read_conventions(self.conventions, checkpoint, self.kind)
        elif new_robot:
            given = self._dataset_conventions(checkpoint, spec, motions)
        with self._suggest_new_robot(bool(motions) and not new_robot):
            manifest = self._resolve_manifest(checkpoint, given, spec)
            manifest = replace(manifest, chunk=self.choose_chunk(manifest.chunk, manifest.horizon))
            plan = make_plan(checkpoint, manifest, self.train, spec, motions, new_robot)

        from vla_rl_policies.openvla.policy import load_policy

        return load_policy(plan, self.lora_rank, device)

    def _dataset_conventions(
        self, checkpoint: OpenVLACheckpoint, spec: EnvSpec, motions: Sequence[Motion]
    ) -> Conventions:
        has_state = self.kind == L1 or checkpoint.part(PROPRIO) is not None
        first = next(iter(checkpoint.manifest.conventions.cameras)) if checkpoint.manifest else "scene"
        return dataset_conventions(self.kind, spec, motions, has_state, first)

    def _resolve_manifest(
        self, checkpoint: OpenVLACheckpoint, given: Conventions | None, spec: EnvSpec
    ) -> OpenVLAManifest:
        """Take each value from the settings, else from the stored manifest, else as in the published checkpoints."""
        stored = checkpoint.manifest or assume_manifest(checkpoint, self.kind, given, spec)
        precision = stored.precision if self.precision == "auto" else self.precision
        return replace(
            stored,
            conventions=self._as_trained(given or stored.conventions),
            statistics=self.statistics or stored.statistics,
            crop=self.crop or stored.crop,
            # Rounding a trained backbone on the next load would undo much of its training.
            precision="float32" if self.train == "full" else precision,
            caveats=tuple(text for text in stored.caveats if not (given and text == ASSUMED_CONVENTIONS)),
        )


@dataclass
class OFTConfig(OpenVLAConfig):
    """OpenVLA-OFT with the discrete head, which gives the tokens of a chunk in one pass."""

    kind: ClassVar[str] = PARALLEL

    attention: Literal["causal", "bidirectional"] | None = None  # null: the checkpoint's, else bidirectional
    # Actions that it was trained to predict; null: the checkpoint's, else 8.
    horizon: int | None = bounded(None, ge=1, le=_MAX_HORIZON)

    def _resolve_manifest(
        self, checkpoint: OpenVLACheckpoint, given: Conventions | None, spec: EnvSpec
    ) -> OpenVLAManifest:
        stored = super()._resolve_manifest(checkpoint, given, spec)
        if self.horizon and self.horizon != stored.horizon:
            stored = replace(stored, horizon=self.horizon, chunk=self.horizon)
        if self.attention:
            caveats = tuple(text for text in stored.caveats if text != ASSUMED_ATTENTION)
            stored = replace(stored, attention=self.attention, caveats=caveats)
        return stored


@dataclass
class OFTL1Config(OFTConfig):
    """OpenVLA-OFT with the L1 head."""

    kind: ClassVar[str] = L1

    train: TrainedPart = "expert"


@dataclass
class OpenVLATinyConfig(OpenVLAConfig):
    """OpenVLA's code on small random weights, to try a setup without a download or a GPU."""

    tiny: ClassVar[bool] = True

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates()

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        self._require_extra()
        if self.path is not None:
            checkpoint = OpenVLACheckpoint.find(self.path, self.kind, for_sft=bool(motions))
            if not checkpoint.architecture.tower_sizes:
                raise InputError(f"{self.path} holds a full-size model, not {self.kind}_tiny. Use policy={self.kind}.")
            return self._open(checkpoint, spec, device, motions)

        horizon, attention = (1, CAUSAL) if self.kind == SEQUENTIAL else (OFT_HORIZON, BIDIRECTIONAL)
        conventions = self._conventions(spec, motions)
        conventions.conversion(spec)
        manifest = OpenVLAManifest(self.kind, conventions, horizon, horizon, attention, False, 1.0, caveats=(_CAVEAT,))

        from vla_rl_policies.openvla.random_checkpoint import write_random_checkpoint

        with tempfile.TemporaryDirectory() as folder:
            write_random_checkpoint(Path(folder), manifest, spec, with_statistics=not motions)
            checkpoint = OpenVLACheckpoint.find(folder, self.kind, for_sft=False)
            return self._open(replace(checkpoint, name="random weights"), spec, device, motions)

    def _dataset_conventions(
        self, checkpoint: OpenVLACheckpoint, spec: EnvSpec, motions: Sequence[Motion]
    ) -> Conventions:
        if self.path is None:
            return self._conventions(spec, motions)
        return super()._dataset_conventions(checkpoint, spec, motions)

    def _conventions(self, spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
        """Conventions for random weights. The L1 head gets every camera and the state, and the others one camera."""
        if self.conventions:
            given = load_conventions(self.conventions)
            cameras = list(given.cameras.items())[: 1 if self.conventions in PRESETS else None]
            return given if self.kind == L1 else replace(given, cameras=dict(cameras), state=())
        # With no state to say where the hand is, the wrist's view is the one that shows the way to go.
        first = "wrist" if "wrist" in spec.cameras and self.kind != L1 else next(iter(spec.cameras), "scene")
        if motions:
            return dataset_conventions(L1 if self.kind == L1 else SEQUENTIAL, spec, motions, self.kind == L1, first)
        if self.kind != L1:
            return Conventions(spec.action, {first: Camera(first, mirror=True)}, state=())
        return Conventions(spec.action, {role: Camera(role, mirror=True) for role in spec.cameras}, arm_state(spec))


@dataclass
class OFTTinyConfig(OFTConfig, OpenVLATinyConfig):
    """OpenVLA-OFT with the discrete head, on small random weights."""


@dataclass
class OFTL1TinyConfig(OFTL1Config, OpenVLATinyConfig):
    """OpenVLA-OFT with the L1 head, on small random weights."""
