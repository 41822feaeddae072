"""The settings of `policy=mini` and its variants: loading a checkpoint, and adapting it to new demonstrations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from vla_rl.contracts import Camera, Conventions, EnvSpec, InputError
from vla_rl.policy import (
    KNOWN,
    MANIFEST,
    Motion,
    SeenStartStates,
    Source,
    as_trained,
    find_folder,
    require_kind,
    whole_checkpoint,
)
from vla_rl.storage import check_tensors, damaged, read_json, read_tensors
from vla_rl_policies.config import (
    OPT_IN_STATE_FIELDS,
    FamilyConfig,
    arm_state,
    demonstrated_conventions,
    pad_or_crop,
    unread_state_fields,
    with_demonstrated_range,
)
from vla_rl_policies.mini.backbone import UNKNOWN, CameraEncoder
from vla_rl_policies.mini.policy import HEADS, WEIGHTS, MiniArchitecture, MiniPolicy, new_policy, seeded_policy

BASE = Path(__file__).with_name("base")

_EMBEDDING, _WORDS, _READOUT = "backbone.embedding.weight", "head.words", "backbone.readout.0.weight"


@dataclass
class MiniConfig(FamilyConfig):
    """Without `path`, it loads a few-shot base that ships in the package, for `sim=tabletop` or `libero_object`."""

    kind: ClassVar[str] = "mini"

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates(unrecorded=("train", "val"))  # the bases have met no test state

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> MiniPolicy:
        stored = policy = self._open(spec, motions)
        if self.new_robot:
            policy = _for_new_robot(policy, spec, motions)
        if motions:
            policy = _with_words(policy, policy.vocabulary.unknown([task.instruction for task in spec.tasks]))
            policy.conventions = with_demonstrated_range(policy.conventions, spec)
        with self._suggest_new_robot(bool(motions)):
            policy.adapt_to(spec)
            _check_sizes(policy, spec, in_sft=bool(motions))
        if motions:
            policy.fit_statistics(motions, spec)
        if self.new_robot and policy.conventions.cameras:
            policy.caveats += ("mini's backbone stays frozen, so it finds only what it knew in the pictures.",)
        policy.label = stored.label
        policy.chunk = self.choose_chunk(stored.chunk, policy.horizon)
        policy.set_steps(self.denoising_steps or getattr(stored, "denoising_steps", 1))
        return policy.to(device)

    def _open(self, spec: EnvSpec, motions: Sequence[Motion]) -> MiniPolicy:
        """Read the stored policy, without adapting it to `spec`."""
        folder = self._shipped(spec) if self.path is None else find_folder(self.path)
        require_kind(str(folder), self.kind)
        manifest = read_json(folder / MANIFEST, "chunk", "denoising_steps", "conventions", "architecture")
        for key in ("chunk", "denoising_steps"):
            if not isinstance(manifest[key], int) or manifest[key] < 1:
                raise damaged(folder / MANIFEST, f"{key} is {manifest[key]!r}, not a positive whole number")
        conventions = Conventions.from_dict(manifest["conventions"], str(folder / MANIFEST))
        if self.path is None:
            conventions = replace(conventions, **KNOWN["libero" if folder.name.startswith("libero_") else "tabletop"])
        else:
            conventions = as_trained(conventions, self.path)
        try:
            policy = HEADS[self.kind](MiniArchitecture(**manifest["architecture"]), conventions)
        except (TypeError, RuntimeError) as error:
            raise damaged(folder / MANIFEST, error) from error
        weights = read_tensors(folder / WEIGHTS)
        check_tensors(folder / WEIGHTS, weights, policy.state_dict())
        policy.load_state_dict(weights)
        policy.label, policy.chunk = f"{self.kind} ({self.path or 'few-shot base'})", manifest["chunk"]
        policy.set_steps(manifest["denoising_steps"])
        return policy

    def _shipped(self, spec: EnvSpec) -> Path:
        own = BASE / f"{spec.simulator}_{self.kind}"
        return own if own.is_dir() else BASE / self.kind


@dataclass
class MiniInsertConfig(MiniConfig):
    """Without `path`, it loads the tabletop base that was fine-tuned on ten demonstrations of `insert`."""

    def _shipped(self, spec: EnvSpec) -> Path:
        return BASE / "mini_insert"


@dataclass
class MiniBlindConfig(MiniConfig):
    """Without `path`, it has random weights and fits any simulator. It reads the state and words, and no camera."""

    task_state: bool = True  # whether random weights also read the fields beyond the arm's, such as a goal

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"task_state": False}

    def unused_keys(self) -> dict[str, str]:
        return {} if self.path is None else {"task_state": "the checkpoint at policy.path says what it reads"}

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates()

    def _open(self, spec: EnvSpec, motions: Sequence[Motion]) -> MiniPolicy:
        if self.path is not None:
            return super()._open(spec, motions)
        if not spec.state:
            raise InputError(f"policy=mini_blind reads only the state, and {spec.choice} gives none.")
        state = arm_state(spec) + (unread_state_fields(arm_state(spec), spec) if self.task_state else ())
        policy = new_policy([replace(spec, cameras={})], state=state)
        policy.label = "mini_blind (random weights)"
        if motions:
            policy.fit_state_statistics(motion.observation for motion in motions)
        return policy


@dataclass
class MiniDiffusionConfig(MiniConfig):
    kind: ClassVar[str] = "mini_diffusion"


@dataclass
class MiniTokenConfig(MiniConfig):
    kind: ClassVar[str] = "mini_token"


def _check_sizes(policy: MiniPolicy, spec: EnvSpec, in_sft: bool) -> None:
    for role, size in policy.architecture.image_sizes.items():
        if tuple(size) != spec.cameras[role]:
            advice = "" if in_sft else f" Set {spec.group}.image_size={size[0]}."
            if spec.simulator == "gymnasium":
                advice = " Have the environment draw that size."
            raise InputError(
                f"The {role} camera gives {spec.cameras[role]} pixels, and this mini policy learned to "
                f"see at {tuple(size)}.{advice}"
            )
    if (count := policy.conventions.state_size(spec)) != policy.architecture.state_size:
        raise InputError(
            f"The state ({', '.join(policy.conventions.state)}) has {count} numbers in {spec.choice}, and this mini "
            f"policy reads {policy.architecture.state_size}. Choose a policy.path= that was trained for this robot."
        )


def _with_words(policy: MiniPolicy, words: Sequence[str]) -> MiniPolicy:
    """Add `words` to the vocabulary without changing any action. The head can learn them; the backbone cannot."""
    if not words:
        return policy
    architecture = replace(policy.architecture, words=[*policy.architecture.words, *words])
    other, weights = seeded_policy(policy.kind, architecture, policy.conventions), policy.state_dict()
    weights[_EMBEDDING] = torch.cat([weights[_EMBEDDING], weights[_EMBEDDING][[UNKNOWN] * len(words)]])
    weights[_WORDS] = pad_or_crop(weights[_WORDS], other.head.words.shape)
    other.load_state_dict(weights)
    return other


def _for_new_robot(policy: MiniPolicy, spec: EnvSpec, motions: Sequence[Motion]) -> MiniPolicy:
    """Keep the backbone of `policy` for the cameras that `spec` has, and add a new head without action statistics."""
    old, demonstrated = policy.conventions, demonstrated_conventions(spec, motions)
    cameras = {role: camera for role, camera in old.cameras.items() if role in spec.cameras}
    keeps_state = not replace(old, action=spec.action, cameras={}).misfits(spec) and not unread_state_fields(
        old.state, spec
    )
    keeps_state = keeps_state and not set(OPT_IN_STATE_FIELDS) & set(demonstrated.state) - set(old.state)
    keeps_state = keeps_state and old.state_size(spec) == policy.architecture.state_size
    conventions = Conventions(spec.action, cameras, old.state if keeps_state else demonstrated.state, old.axis_angle)
    sizes = {role: list(spec.cameras[role]) for role in cameras}
    architecture = replace(policy.architecture, image_sizes=sizes, state_size=conventions.state_size(spec))
    other = seeded_policy(policy.kind, architecture, conventions)

    weights = {name: each for name, each in policy.state_dict().items() if name.startswith("backbone.")}
    weights = {name: each for name, each in weights.items() if ".eyes." not in name}
    weights[_READOUT] = _readout(policy, cameras, None if keeps_state else architecture.state_size)
    if keeps_state:  # the frozen backbone was trained with these statistics
        weights |= {"state_mean": policy.state_mean, "state_scale": policy.state_scale}
    other.load_state_dict(weights, strict=False)
    for eye, role in zip(other.backbone.eyes, cameras, strict=True):
        eye.load_state_dict(policy.backbone.eyes[list(old.cameras).index(role)].state_dict())
    if keeps_state:
        other.widen_state_statistics(motions, spec)
    else:
        other.fit_state_statistics(motion.observation for motion in motions)
    return other


def _readout(policy: MiniPolicy, cameras: dict[str, Camera], new_state_size: int | None) -> Tensor:
    """The first weight of the backbone's readout, for these `cameras` only. A new state gets zero weights."""
    weight, roles = policy.get_parameter(_READOUT), list(policy.conventions.cameras)
    sizes = [*[CameraEncoder.size] * len(roles), policy.architecture.state_size]
    *eyes, state, words = weight.split([*sizes, weight.shape[1] - sum(sizes)], dim=1)
    if new_state_size is not None:
        state = weight.new_zeros(len(weight), new_state_size)
    return torch.cat([*(eyes[roles.index(role)] for role in cameras), state, words], dim=1)
