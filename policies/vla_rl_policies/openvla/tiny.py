"""The `_tiny` choices: OpenVLA's code on small random weights, to try a setup without a download or a GPU."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch

from vla_rl.contracts import Camera, Conventions, EnvSpec, InputError
from vla_rl.policy import PRESETS, Motion, Policy, SeenStartStates, load_conventions
from vla_rl_policies.fine_tuning import arm_state
from vla_rl_policies.openvla.checkpoint import Checkpoint
from vla_rl_policies.openvla.config import OFTConfig, OFTL1Config, OpenVLAConfig
from vla_rl_policies.openvla.manifest import BIDIRECTIONAL, CAUSAL, L1, SEQUENTIAL, Manifest
from vla_rl_policies.openvla.published import OFT_HORIZON, dataset_conventions

_CAVEAT = "This OpenVLA started from small random weights. It tries the code; its scores say nothing about OpenVLA."


@dataclass
class OpenVLATinyConfig(OpenVLAConfig):
    tiny: ClassVar[bool] = True

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates()

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        self._require_extra()
        if self.path is not None:
            checkpoint = Checkpoint.find(self.path, self.kind, for_sft=bool(motions))
            if not checkpoint.architecture.tower_sizes:
                raise InputError(f"{self.path} holds a full-size model, not {self.kind}_tiny. Use policy={self.kind}.")
            return self._open(checkpoint, spec, device, motions)

        horizon, attention = (1, CAUSAL) if self.kind == SEQUENTIAL else (OFT_HORIZON, BIDIRECTIONAL)
        conventions = self._conventions(spec, motions)
        conventions.conversion(spec)
        manifest = Manifest(self.kind, conventions, horizon, horizon, attention, False, 1.0, caveats=(_CAVEAT,))

        from vla_rl_policies.openvla.random_checkpoint import write_random_checkpoint

        with tempfile.TemporaryDirectory() as folder:
            write_random_checkpoint(Path(folder), manifest, spec, with_statistics=not motions)
            checkpoint = Checkpoint.find(folder, self.kind, for_sft=False)
            return self._open(replace(checkpoint, name="random weights"), spec, device, motions)

    def _demonstrated(self, checkpoint: Checkpoint, spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
        if self.path is None:
            return self._conventions(spec, motions)
        return super()._demonstrated(checkpoint, spec, motions)

    def _conventions(self, spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
        """The environment's own actions. The L1 head gets every camera and the state, and the others one camera."""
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
    pass


@dataclass
class OFTL1TinyConfig(OFTL1Config, OpenVLATinyConfig):
    pass
