"""The settings of `policy=openvla`, `openvla_oft` and `openvla_oft_l1`.

The weights are 15 GB, so all that a checkpoint's small files can show to be wrong is refused before they are
downloaded, and before transformers is imported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch

from vla_rl.contracts import Conventions, EnvSpec, bounded, require, require_extra
from vla_rl.policy import Motion, Policy, Source, Unstated
from vla_rl_policies.backbone_config import BackboneConfig, Trained
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.openvla import published
from vla_rl_policies.openvla.checkpoint import PROPRIO, Checkpoint
from vla_rl_policies.openvla.manifest import L1, PARALLEL, SEQUENTIAL, Manifest
from vla_rl_policies.openvla.plan import make_plan, starts_head
from vla_rl_policies.openvla.statistics import choose_dataset
from vla_rl_policies.openvla.weights import shard_names

_MAX_HORIZON = 1024


@dataclass
class OpenVLAConfig(BackboneConfig):
    """OpenVLA, which gives one action token by token."""

    kind: ClassVar[str] = SEQUENTIAL
    tiny: ClassVar[bool] = False

    statistics: str | None = None  # the dataset whose statistics scale actions; null: the suite's, or the only one
    # The share of a frame's area that is kept; null: the checkpoint's, else 0.9.
    crop: float | None = bounded(None, gt=0, le=1)
    train: Trained = "lora"  # expert: the head; lora: and adapters on Llama; full: everything

    def __post_init__(self) -> None:
        steps = self.denoising_steps
        require(steps is None, "policy.denoising_steps", steps, f"null, since {self.kind} does not denoise")

    def unused_keys(self) -> dict[str, str]:
        measured = {"statistics": "policy.new_robot measures the statistics"} if self.new_robot else {}
        return super().unused_keys() | measured

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        checkpoint = Checkpoint.find(str(self.path), self.kind, for_sft=False)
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
        source = self.path or published.default_path(self.kind, spec)
        return self._open(Checkpoint.find(source, self.kind, for_sft=bool(motions)), spec, device, motions)

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        self._require_extra()
        if self.path is None and self.tiny:
            return ()
        checkpoint = Checkpoint.find(self.path or published.default_path(self.kind, spec), self.kind, for_sft=True)
        return checkpoint.sources([*(() if checkpoint.base else shard_names(checkpoint)), ADAPTERS])

    def unstated_inputs(self) -> Unstated | None:
        if self.path is None or (checkpoint := Checkpoint.find(self.path, self.kind, for_sft=False)).manifest:
            return None
        proprio = any(file.startswith(PROPRIO) for file in checkpoint.files)  # OFT has both that and a wrist camera
        return Unstated(("image", "wrist_image")[: 1 + proprio], None if proprio else 0)

    def _require_extra(self) -> None:
        require_extra("openvla", f"policy={self.kind}", "transformers", "timm", "peft")

    def _open(self, checkpoint: Checkpoint, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        is_base = starts_head(checkpoint, self.kind) or not choose_dataset(checkpoint, self.statistics, spec.suite)
        stored = checkpoint.manifest
        new_robot = bool(motions) and (self.new_robot or (is_base and not (stored and stored.statistics)))
        given = None
        if self.conventions:
            given = published.read_conventions(self.conventions, checkpoint, self.kind)
        elif new_robot:
            given = self._demonstrated(checkpoint, spec, motions)
        with self._fitting(bool(motions) and not new_robot):
            manifest = self._settle(checkpoint, given, spec)
            manifest = replace(manifest, chunk=self.choose_chunk(manifest.chunk, manifest.horizon))
            plan = make_plan(checkpoint, manifest, self.train, spec, motions, new_robot)

        from vla_rl_policies.openvla.loader import load_policy

        return load_policy(plan, self.lora_rank, device)

    def _demonstrated(self, checkpoint: Checkpoint, spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
        has_state = self.kind == L1 or checkpoint.part(PROPRIO) is not None
        first = next(iter(checkpoint.manifest.conventions.cameras)) if checkpoint.manifest else "scene"
        return published.dataset_conventions(self.kind, spec, motions, has_state, first)

    def _settle(self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec) -> Manifest:
        """Each value from the settings, else from our manifest, else as the published checkpoints have it."""
        stored = checkpoint.manifest or published.assume_manifest(checkpoint, self.kind, given, spec)
        precision = stored.precision if self.precision == "auto" else self.precision
        return replace(
            stored,
            conventions=self._as_trained(given or stored.conventions),
            statistics=self.statistics or stored.statistics,
            crop=self.crop or stored.crop,
            # Rounding a trained backbone on the next load would undo much of its training.
            precision="float32" if self.train == "full" else precision,
            caveats=tuple(text for text in stored.caveats if not (given and text == published.ASSUMED_CONVENTIONS)),
        )


@dataclass
class OFTConfig(OpenVLAConfig):
    """OpenVLA-OFT with the discrete head, which gives the tokens of a chunk in one pass."""

    kind: ClassVar[str] = PARALLEL

    attention: Literal["causal", "bidirectional"] | None = None  # null: the checkpoint's, else bidirectional
    # Actions that it was trained to predict; null: the checkpoint's, else 8.
    horizon: int | None = bounded(None, ge=1, le=_MAX_HORIZON)

    def _settle(self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec) -> Manifest:
        stored = super()._settle(checkpoint, given, spec)
        if self.horizon and self.horizon != stored.horizon:
            stored = replace(stored, horizon=self.horizon, chunk=self.horizon)
        if self.attention:
            caveats = tuple(text for text in stored.caveats if text != published.ASSUMED_ATTENTION)
            stored = replace(stored, attention=self.attention, caveats=caveats)
        return stored


@dataclass
class OFTL1Config(OFTConfig):
    """OpenVLA-OFT with the L1 head."""

    kind: ClassVar[str] = L1

    train: Trained = "expert"
