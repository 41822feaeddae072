"""The settings of `policy=mini` and of its other heads, and their strict loader."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.policy import Motion, PolicyConfig
from vla_rl.policy.exposure import Exposure
from vla_rl.policy.folder import MANIFEST, Source, find_folder, whole_checkpoint
from vla_rl.policy.kinds import require_kind
from vla_rl.storage import check_tensors, damaged, read_json, read_tensors
from vla_rl_policies.mini.heads import HEADS, new_policy
from vla_rl_policies.mini.policy import WEIGHTS, Architecture, MiniPolicy

BASE = Path(__file__).with_name("base")


@dataclass
class MiniConfig(PolicyConfig):
    """With no path: a few-shot base that ships in the package, for `sim=tabletop` or for `libero_object`."""

    kind: ClassVar[str] = "mini"

    def _default_exposure(self) -> Exposure:
        return Exposure(unrecorded=("train", "val"))  # the bases have met no test state

    def _sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def load(self, spec: EnvSpec, device: torch.device) -> MiniPolicy:
        folder = self._shipped(spec) if self.path is None else find_folder(self.path)
        require_kind(str(folder), self.kind)
        manifest = read_json(folder / MANIFEST, "chunk", "denoising_steps", "conventions", "architecture")
        for key in ("chunk", "denoising_steps"):
            if not isinstance(manifest[key], int) or manifest[key] < 1:
                raise damaged(folder / MANIFEST, f"{key} is {manifest[key]!r}, not a positive whole number")
        conventions = Conventions.from_dict(manifest["conventions"], str(folder / MANIFEST))
        conventions.check(spec)
        try:
            policy = HEADS[self.kind](Architecture(**manifest["architecture"]), conventions)
        except (TypeError, RuntimeError) as error:
            raise damaged(folder / MANIFEST, error) from error
        for role, size in policy.architecture.image_sizes.items():
            if tuple(size) != spec.cameras[role]:
                raise InputError(
                    f"The {role} camera gives {spec.cameras[role]} pixels, and this mini policy learned to "
                    f"see at {tuple(size)}. Set {spec.group}.image_size={size[0]}."
                )

        weights = read_tensors(folder / WEIGHTS)
        check_tensors(folder / WEIGHTS, weights, policy.state_dict())
        policy.load_state_dict(weights)

        policy.label = f"{self.kind} ({self.path or 'few-shot base'})"
        policy.chunk = self.choose_chunk(manifest["chunk"], policy.horizon)
        policy.set_steps(self.denoising_steps or manifest["denoising_steps"])
        if unknown := policy.vocabulary.unknown([task.instruction for task in spec.tasks]):
            policy.caveats = (f"This mini policy has never seen the words: {', '.join(unknown)}.",)
        return policy.to(device)

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> MiniPolicy:
        policy = self.load(spec, device)
        policy.fit_statistics(torch.from_numpy(np.concatenate([each.actions for each in motions])))
        return policy

    def _shipped(self, spec: EnvSpec) -> Path:
        own = BASE / f"{spec.simulator}_{self.kind}"
        return own if own.is_dir() else BASE / self.kind


@dataclass
class MiniInsertConfig(MiniConfig):
    """With no path: the tabletop base, fine-tuned on ten demonstrations of `insert`."""

    def _shipped(self, spec: EnvSpec) -> Path:
        return BASE / "mini_insert"


@dataclass
class MiniBlindConfig(MiniConfig):
    """With no path: random weights for any simulator. It reads the state and the words, and no camera."""

    def _default_exposure(self) -> Exposure:
        return Exposure()

    def load(self, spec: EnvSpec, device: torch.device) -> MiniPolicy:
        if self.path is not None:
            return super().load(spec, device)
        if not spec.state:
            raise InputError(f"policy=mini_blind reads only the state, and {spec.choice} gives none.")
        policy = new_policy([replace(spec, cameras={})])
        policy.label = "mini_blind (random weights)"
        policy.chunk = self.choose_chunk(policy.chunk, policy.horizon)
        if self.denoising_steps:
            policy.set_steps(self.denoising_steps)
        return policy.to(device)

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> MiniPolicy:
        policy = super().load_for_sft(spec, device, motions)
        if self.path is None:
            policy.fit_state_statistics(each.observation for each in motions)
        return policy


@dataclass
class MiniDiffusionConfig(MiniConfig):
    kind: ClassVar[str] = "mini_diffusion"


@dataclass
class MiniTokenConfig(MiniConfig):
    kind: ClassVar[str] = "mini_token"
