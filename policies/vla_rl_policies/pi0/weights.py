"""`model.safetensors`: its key layouts, and a strict reader that holds one tensor at a time."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vla_rl.contracts import InputError
from vla_rl.storage import check_shapes, damaged, write_tensors

EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_TIED_HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
_UNUSED_HEAD = "model.paligemma_with_expert.gemma_expert.lm_head.weight"
_TOWER, _PUBLISHED_TOWER = ".vision_tower.", ".vision_tower.vision_model."
_FLOATS = ("F64", "F32", "F16", "BF16")


class WeightsFile:
    """Opening reads the header only, and refuses a file that is shorter than the header says."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                stored = file.keys()
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in stored}
                quantised = [key for key in stored if file.get_slice(key).get_dtype() not in _FLOATS]
        except (OSError, SafetensorError) as error:
            raise damaged(path, error) from error
        if quantised:
            raise InputError(f"{path} holds {quantised[0]} in a quantised type. Use the unquantised weights.")
        self._keys = _keys_by_model_name(path, stored)
        self._shapes = {name: shapes[key] for name, key in self._keys.items()}

    def load_into(self, model: nn.Module, device: torch.device) -> None:
        """Fill a model on the meta device. Each weight keeps the dtype that it has there."""
        slots = model.state_dict()
        check_shapes(self.path, self._shapes, {name: tuple(slot.shape) for name, slot in slots.items()})
        tensors = {name: self._read(name, slot.dtype, device) for name, slot in slots.items()}
        model.load_state_dict(tensors, assign=True)

    def _read(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        # Mapped pages count as resident until the file is closed, so it is opened for each tensor.
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self._keys[name]).to(device, dtype, copy=True)


def write_weights(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a model's tensors under the keys of the published checkpoints."""
    published = {name.replace(_TOWER, _PUBLISHED_TOWER): tensor for name, tensor in tensors.items()}
    embedding = published[_TIED_HEAD] = published.pop(EMBEDDING)
    # Nothing reads the expert's text head, but LeRobot's loader wants one.
    expert_width = len(tensors["model.action_in_proj.weight"])
    published[_UNUSED_HEAD] = torch.zeros(len(embedding), expert_width, dtype=torch.bfloat16)
    write_tensors(path, published)


def _keys_by_model_name(path: Path, stored: list[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for key in stored:
        name = "model." + key.removeprefix("model.").replace(_PUBLISHED_TOWER, _TOWER)
        name = name.replace("model.time_mlp_", "model.action_time_mlp_")
        if name in keys:
            raise damaged(path, f"{keys[name]} and {key} are the same weight")
        keys[name] = key
    keys.pop(_UNUSED_HEAD, None)
    # The token embedding is tied to the text head, and a file may keep either or both.
    if tied := keys.pop(_TIED_HEAD, None):
        keys.setdefault(EMBEDDING, tied)
    return keys
