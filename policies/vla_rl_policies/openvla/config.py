"""The settings of `policy=openvla`, `openvla_oft` and `openvla_oft_l1`.

The weights are 15 GB, so all that a checkpoint's small files can show to be wrong is refused before they are
downloaded, and before transformers is imported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from vla_rl.contracts import EnvSpec
from vla_rl.contracts.errors import require, require_extra
from vla_rl.policy import Motion, Policy, PolicyConfig
from vla_rl.policy.config import Unstated
from vla_rl.policy.folder import Source
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.openvla import published
from vla_rl_policies.openvla.checkpoint import PROPRIO, Checkpoint
from vla_rl_policies.openvla.manifest import BIDIRECTIONAL, CAUSAL, L1, PARALLEL, SEQUENTIAL, Manifest
from vla_rl_policies.openvla.plan import make_plan
from vla_rl_policies.openvla.weights import shard_names
from vla_rl_policies.precision import PRECISIONS

_TRAINED = ("expert", "lora", "full")


@dataclass
class OpenVLAConfig(PolicyConfig):
    """OpenVLA, which gives one action token by token."""

    kind: ClassVar[str] = SEQUENTIAL
    tiny: ClassVar[bool] = False

    conventions: str | None = None  # "libero" or a YAML or JSON file; null: the checkpoint's
    statistics: str | None = None  # the dataset whose statistics scale actions; null: the suite's, or the only one
    crop: float | None = None  # the share of a frame's area that is kept; null: the checkpoint's, else 0.9
    precision: str = "auto"  # of the frozen backbone: auto, float32 or bfloat16
    train: str = "lora"  # expert: the head; lora: and adapters on Llama; full: everything
    lora_rank: int | None = None  # null: that of the checkpoint's adapters, else 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.precision in PRECISIONS, "policy.precision", self.precision, " or ".join(PRECISIONS))
        require(self.train in _TRAINED, "policy.train", self.train, " or ".join(_TRAINED))
        require(self.lora_rank is None or self.lora_rank > 0, "policy.lora_rank", self.lora_rank, "at least 1")
        require(self.crop is None or 0 < self.crop <= 1, "policy.crop", self.crop, "above 0 and at most 1")
        steps = self.denoising_steps
        require(steps is None, "policy.denoising_steps", steps, f"null, since {self.kind} does not denoise")

    def load(self, spec: EnvSpec, device: torch.device) -> Policy:
        return self._load(spec, device, None)

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        return self._load(spec, device, motions)

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion] | None) -> Policy:
        self._require_extra()
        source = self.path or published.default_path(self.kind, spec)
        return self._open(Checkpoint.find(source, self.kind, for_sft=bool(motions)), spec, device, motions)

    def _sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        self._require_extra()
        if self.path is None and self.tiny:
            return ()
        checkpoint = Checkpoint.find(self.path or published.default_path(self.kind, spec), self.kind, for_sft=True)
        return checkpoint.sources([*shard_names(checkpoint), ADAPTERS])

    def _unstated(self) -> Unstated | None:
        if self.path is None or (checkpoint := Checkpoint.find(self.path, self.kind, for_sft=False)).manifest:
            return None
        proprio = any(file.startswith(PROPRIO) for file in checkpoint.files)  # OFT has both that and a wrist camera
        return Unstated(("image", "wrist_image")[: 1 + proprio], None if proprio else 0)

    def _require_extra(self) -> None:
        require_extra("openvla", f"policy={self.kind}", "transformers", "timm", "peft")

    def _open(
        self, checkpoint: Checkpoint, spec: EnvSpec, device: torch.device, motions: Sequence[Motion] | None
    ) -> Policy:
        manifest = self._settle(checkpoint, spec)
        manifest = replace(manifest, chunk=self.choose_chunk(manifest.chunk, manifest.horizon))
        plan = make_plan(checkpoint, manifest, self.train, spec, motions)

        from vla_rl_policies.openvla.loader import load_policy

        return load_policy(plan, self.lora_rank, device)

    def _settle(self, checkpoint: Checkpoint, spec: EnvSpec) -> Manifest:
        """Each value from the settings, else from our manifest, else as the published checkpoints have it."""
        given = published.read_conventions(self.conventions, checkpoint, self.kind) if self.conventions else None
        stored = checkpoint.manifest or published.assume_manifest(checkpoint, self.kind, given, spec)
        precision = stored.precision if self.precision == "auto" else self.precision
        return replace(
            stored,
            conventions=given or stored.conventions,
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

    attention: str | None = None  # causal or bidirectional; null: the checkpoint's, else bidirectional
    horizon: int | None = None  # actions that it was trained to predict; null: the checkpoint's, else 8

    def __post_init__(self) -> None:
        super().__post_init__()
        modes = (CAUSAL, BIDIRECTIONAL)
        require(self.attention in (None, *modes), "policy.attention", self.attention, " or ".join(modes))
        require(self.horizon is None or self.horizon > 0, "policy.horizon", self.horizon, "at least 1")

    def _settle(self, checkpoint: Checkpoint, spec: EnvSpec) -> Manifest:
        stored = super()._settle(checkpoint, spec)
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

    train: str = "expert"
