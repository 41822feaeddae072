"""The key layouts of `model.safetensors`."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.storage import write_tensors
from vla_rl_policies.lerobot.weights import WeightsFile

EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_TIED_HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
_UNUSED_HEAD = "model.paligemma_with_expert.gemma_expert.lm_head.weight"
_TOWER, _PUBLISHED_TOWER = ".vision_tower.", ".vision_tower.vision_model."


def open_weights(path: Path) -> WeightsFile:
    return WeightsFile(path, _model_name, {_TIED_HEAD: EMBEDDING})


def write_weights(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a model's tensors under the keys of the published checkpoints."""
    published = {name.replace(_TOWER, _PUBLISHED_TOWER): tensor for name, tensor in tensors.items()}
    embedding = published[_TIED_HEAD] = published.pop(EMBEDDING)
    # Nothing reads the expert's text head, but LeRobot's loader wants one.
    expert_width = len(tensors["model.action_in_proj.weight"])
    published[_UNUSED_HEAD] = torch.zeros(len(embedding), expert_width, dtype=torch.bfloat16)
    write_tensors(path, published)


def _model_name(key: str) -> str | None:
    name = "model." + key.removeprefix("model.").replace(_PUBLISHED_TOWER, _TOWER)
    return None if name == _UNUSED_HEAD else name.replace("model.time_mlp_", "model.action_time_mlp_")
