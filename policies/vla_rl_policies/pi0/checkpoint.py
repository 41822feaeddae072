"""What is specific to π0 and π0.5 checkpoints: the published ones, their sizes, LeRobot version and weight keys."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.policy import LIBERO, require_weights, tensor_types
from vla_rl.storage import damaged, read_json, write_json, write_tensors
from vla_rl_policies.lerobot.checkpoint import (
    STATE_PROMPT,
    WEIGHTS,
    DefaultCheckpoint,
    Family,
    LeRobotCheckpoint,
    PublishedCheckpoint,
)
from vla_rl_policies.lerobot.config import LeRobotPlan
from vla_rl_policies.lerobot.statistics import is_base_model
from vla_rl_policies.lerobot.weights import WeightsFile, model_name

PLAIN_PROMPT = "pi0_new_line_processor"
TOKENIZER = "google/paligemma-3b-pt-224"

_GATED = (
    f"In place of the usual {TOKENIZER}, which is gated, you can give policy.tokenizer= a folder "
    "that holds a copy of it, or openpi's paligemma_tokenizer.model."
)

LEROBOT_NAME = "lerobot/{kind}_libero_finetuned"
RLINF_PI0 = "RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT"
RLINF_PI0_LONG = "RLinf/RLinf-Pi0-LIBERO-Long-SFT"
RLINF_PI05 = "RLinf/RLinf-Pi05-LIBERO-SFT"

_LEROBOT_PI0, _LEROBOT_PI05 = (LEROBOT_NAME.format(kind=kind) for kind in ("pi0", "pi05"))
_SHORT, _LONG = ("libero_spatial", "libero_object", "libero_goal"), ("libero_10",)
_FROM_LEROBOT = PublishedCheckpoint(LIBERO, _SHORT + _LONG, old_lerobot=True)  # its names redirect to NAME_v044

# The defaults' chunks and denoising steps are those of RLinf's configs for each suite.
PI0 = Family(
    "pi0",
    prompt_steps=(PLAIN_PROMPT,),
    tokenizer_advice=_GATED,
    published={
        _LEROBOT_PI0: _FROM_LEROBOT,
        f"{_LEROBOT_PI0}_v044": _FROM_LEROBOT,
        RLINF_PI0: PublishedCheckpoint(LIBERO, _SHORT),
        RLINF_PI0_LONG: PublishedCheckpoint(LIBERO, _LONG),
    },
    defaults={
        "libero": DefaultCheckpoint(_LEROBOT_PI0, chunk=5, denoising_steps=4),
        "libero/libero_10": DefaultCheckpoint(_LEROBOT_PI0, chunk=10, denoising_steps=4),
    },
)
PI05 = Family(
    "pi05",
    prompt_steps=(STATE_PROMPT, PLAIN_PROMPT),
    tokenizer_advice=_GATED,
    published={
        _LEROBOT_PI05: _FROM_LEROBOT,
        f"{_LEROBOT_PI05}_v044": _FROM_LEROBOT,
        RLINF_PI05: PublishedCheckpoint(LIBERO, _SHORT + _LONG),
    },
    # LeRobot's π0.5 succeeds in 96% or more, which leaves RL nothing to gain.
    defaults={
        "libero": DefaultCheckpoint(RLINF_PI05, chunk=5, denoising_steps=5),
        "libero/libero_spatial": DefaultCheckpoint(RLINF_PI05, chunk=5, denoising_steps=3),
        "libero/libero_10": DefaultCheckpoint(RLINF_PI05, chunk=10, denoising_steps=5),
    },
)

SIZES = "vla_rl_sizes.json"

UNKNOWN_VERSION = (
    "The checkpoint is from LeRobot 0.4 or 0.5.0, which prepared inputs differently, and its files do not say which. "
    "0.5.0 is assumed. Confirm that with policy.old_lerobot=false, or give true if it was trained with 0.4."
)

_SINCE_0_5_1 = "use_relative_actions"
_IN_0_4_4 = {"use_peft", "train_expert_only"}

EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_TIED_HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
_UNUSED_HEAD = "model.paligemma_with_expert.gemma_expert.lm_head.weight"
_TOWER, _PUBLISHED_TOWER = ".vision_tower.", ".vision_tower.vision_model."
_TIME_MLPS = {"pi0": "model.action_time_mlp_", "pi05": "model.time_mlp_"}
_RL_HEADS = ("model.value_head.", "model.noise_head.")  # RLinf saves its critic and its noise among the weights


@dataclass(frozen=True)
class PiSizes:
    """The sizes of a shrunken model, for which LeRobot's config has no keys.

    The language model and the expert share `depth` and `head_size`, since they attend together. A tower whose width is
    None keeps all its full-size widths. Otherwise its MLPs are twice as wide as the tower.
    """

    vocabulary: int
    vision_depth: int
    depth: int
    vision_width: int | None = None
    language_width: int | None = None
    expert_width: int | None = None
    head_size: int = 256

    def write(self, folder: Path) -> None:
        write_json(folder / SIZES, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "PiSizes | None":
        if not (folder / SIZES).exists():
            return None
        try:
            return cls(**read_json(folder / SIZES))
        except TypeError as error:
            raise damaged(folder / SIZES, error) from error


def trained_by_old_lerobot(checkpoint: LeRobotCheckpoint) -> bool | None:
    """Infer whether LeRobot up to 0.4.4 trained a checkpoint without a manifest. None means that it is unclear.

    No file records the version. It matters because those versions padded non-square frames with -3 in place of -1, and
    wrote π0.5's state into the prompt with its padding.
    """
    config = checkpoint.config
    if known := checkpoint.family.find_published(checkpoint.source):
        return known.old_lerobot
    if is_base_model(checkpoint) or _SINCE_0_5_1 in config:  # a base model will learn whichever inputs it is given
        return False
    if not config.keys() >= _IN_0_4_4:
        return True
    # 0.5.0 has the config of 0.4.4. But it stores the token embedding apart from lm_head, and never rounds SigLIP.
    if checkpoint.is_peft:  # the base model's weights say nothing of who trained the adapter
        return None
    require_weights(checkpoint.name, checkpoint.family.advice)
    types = tensor_types(checkpoint.name, WEIGHTS)
    signs = {not any(name.endswith("language_model.embed_tokens.weight") for name in types)}
    if config.get("dtype") == "bfloat16":
        signs.add(any(".vision_tower." in name and dtype == "BF16" for name, dtype in types.items()))
    return signs.pop() if len(signs) == 1 else None


def input_differences(checkpoint: LeRobotCheckpoint, conventions: Conventions, spec: EnvSpec) -> list[str]:
    """Describe each way in which LeRobot since 0.5.0 prepares the inputs of `spec` differently from 0.4.4."""
    found = []
    state_size, padded = conventions.state_size(spec), checkpoint.config["max_state_dim"]
    if STATE_PROMPT in checkpoint.preprocessor.steps and state_size < padded:
        found.append(f"writes {state_size} state numbers into the prompt, not {padded}")
    height, width = checkpoint.config.get("image_resolution", (224, 224))
    if any(spec.cameras[role][0] * width != spec.cameras[role][1] * height for role in conventions.cameras):
        found.append("pads frames with -1, not -3")
    return found


def open_weights(plan: LeRobotPlan) -> WeightsFile:
    return WeightsFile.from_plan(plan, partial(_model_name, plan.checkpoint.family.kind), {_TIED_HEAD: EMBEDDING})


def published_weights(tensors: Iterable[tuple[str, Tensor]], openpi: bool = False) -> dict[str, Tensor]:
    """Rename a model's tensors to the keys of the published checkpoints."""
    published = {name.replace(_TOWER, _PUBLISHED_TOWER): tensor for name, tensor in tensors}
    embedding = published[_TIED_HEAD] = published.pop(EMBEDDING)
    # Nothing reads the expert's text head, but both libraries' loaders want one.
    expert_width = len(published["model.action_in_proj.weight"])
    published[_UNUSED_HEAD] = torch.zeros(len(embedding), expert_width, dtype=torch.bfloat16)
    return {name.removeprefix("model.") if openpi else name: tensor for name, tensor in published.items()}


def write_weights(path: Path, tensors: Iterable[tuple[str, Tensor]], openpi: bool = False) -> None:
    write_tensors(path, published_weights(tensors, openpi))


def _model_name(kind: str, key: str) -> str | None:
    if (stored := model_name(key)) is None:
        return None
    name = "model." + stored.removeprefix("model.").replace(_PUBLISHED_TOWER, _TOWER)
    for spelling in _TIME_MLPS.values():  # LeRobot takes either for both models
        name = name.replace(spelling, _TIME_MLPS[kind])
    return None if name == _UNUSED_HEAD or name.startswith(_RL_HEADS) else name
