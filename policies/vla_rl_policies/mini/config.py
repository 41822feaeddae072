"""The settings of `policy=mini` and of its other heads, and their strict loader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from vla_rl.contracts import Conventions, EnvSpec, InputError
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
from vla_rl_policies.fine_tuning import FamilyConfig, arm_state, unread_state, with_demonstrated_range
from vla_rl_policies.mini.adapting import for_new_robot, with_words
from vla_rl_policies.mini.heads import HEADS, new_policy
from vla_rl_policies.mini.policy import WEIGHTS, Architecture, MiniPolicy

BASE = Path(__file__).with_name("base")


@dataclass
class MiniConfig(FamilyConfig):
    """With no path: a few-shot base that ships in the package, for `sim=tabletop` or for `libero_object`."""

    kind: ClassVar[str] = "mini"

    def default_start_states(self) -> SeenStartStates:
        return SeenStartStates(unrecorded=("train", "val"))  # the bases have met no test state

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> MiniPolicy:
        stored = policy = self._open(spec, motions)
        if self.new_robot:
            policy = for_new_robot(policy, spec, motions)
        if motions:
            policy = with_words(policy, policy.vocabulary.unknown([task.instruction for task in spec.tasks]))
            policy.conventions = with_demonstrated_range(policy.conventions, spec)
        with self._fitting(bool(motions)):
            policy.act_in(spec)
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
        """The policy as it is stored."""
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
            policy = HEADS[self.kind](Architecture(**manifest["architecture"]), conventions)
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
    """With no path: the tabletop base, fine-tuned on ten demonstrations of `insert`."""

    def _shipped(self, spec: EnvSpec) -> Path:
        return BASE / "mini_insert"


@dataclass
class MiniBlindConfig(MiniConfig):
    """With no path: random weights for any simulator. It reads the state and the words, and no camera."""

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
        state = arm_state(spec) + (unread_state(arm_state(spec), spec) if self.task_state else ())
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
