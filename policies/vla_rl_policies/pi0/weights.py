"""The key layouts of `model.safetensors`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.storage import write_tensors
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.weights import WeightsFile, model_name

EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_TIED_HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
_UNUSED_HEAD = "model.paligemma_with_expert.gemma_expert.lm_head.weight"
_TOWER, _PUBLISHED_TOWER = ".vision_tower.", ".vision_tower.vision_model."
_TIME_MLPS = {"pi0": "model.action_time_mlp_", "pi05": "model.time_mlp_"}
_RL_HEADS = ("model.value_head.", "model.noise_head.")  # RLinf saves its critic and its noise among the weights


def open_weights(plan: Plan) -> WeightsFile:
    return WeightsFile.of(plan, partial(_model_name, plan.checkpoint.family.kind), {_TIED_HEAD: EMBEDDING})


def published_weights(tensors: Iterable[tuple[str, Tensor]], openpi: bool = False) -> dict[str, Tensor]:
    """A model's tensors under the keys of the published checkpoints."""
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
