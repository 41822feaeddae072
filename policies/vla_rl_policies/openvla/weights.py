"""Sharded safetensors with their index: a strict reader and a writer that hold little at a time."""

import json
from collections.abc import Iterable, Mapping
from itertools import accumulate, groupby
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vla_rl.contracts import InputError
from vla_rl.storage import check_shapes, damaged, read_json, read_tensors, write_tensors, write_text
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.openvla.checkpoint import LORA, Checkpoint
from vla_rl_policies.peft_adapter import ADAPTER_WEIGHTS, PeftAdapter

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
LM_HEAD = "language_model.lm_head.weight"

_SHARD = 1_000_000_000  # weights: 2 GB in bfloat16
_FLOATS = ("F64", "F32", "F16", "BF16")
_CRITIC = "value_head."  # RLinf saves its critic among the policy's weights


def published_name(name: str) -> str:
    """OpenVLA renames timm's LayerScale, since old transformers rewrote any key with "gamma" in it."""
    return name.replace(".gamma", ".scale_factor")


class Shards:
    """Opening downloads the files, with any adapters, and reads their headers only."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        holder = checkpoint.base or checkpoint
        files = shard_names(holder)
        self._folder = holder.fetch(*files, ADAPTERS)
        for file in files:
            try:
                self._scan(self._folder / file)
            except (OSError, SafetensorError) as error:
                raise damaged(self._folder / file, error) from error
        self._adapter = None
        if checkpoint.base:
            self._adapter = PeftAdapter.read(checkpoint.fetch(f"{LORA}/{ADAPTER_WEIGHTS}") / LORA, published_name)
            self._adapter.check(self._shapes)

    def load_into(self, model: nn.Module, device: torch.device) -> None:
        """Fill a model on the meta device. Each weight keeps the dtype that it has there."""
        slots = model.state_dict()
        check_shapes(self._folder, self._shapes, {published_name(name): tuple(t.shape) for name, t in slots.items()})
        for path in {path for path, _ in self._places.values()}:
            read_tensors(path)  # verifies the checksum, if it has one
        model.load_state_dict({name: self.read(name, t.dtype, device) for name, t in slots.items()}, assign=True)

    def read(self, name: str, dtype: torch.dtype, device: torch.device, rows: range | None = None) -> Tensor:
        # Mapped pages count as resident until the file is closed, so it is opened for each tensor.
        path, key = self._places[published_name(name)]
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(key)
            if self._adapter is not None:
                tensor = self._adapter.apply(published_name(name), tensor)
            return (tensor if rows is None else tensor[rows.start : rows.stop]).to(device, dtype, copy=True)

    def _scan(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            for key in (key for key in keys if not key.startswith(_CRITIC)):
                name, header = published_name(key), file.get_slice(key)
                if header.get_dtype() not in _FLOATS:
                    raise InputError(f"{path} holds {key} in a quantised type. Use the unquantised weights.")
                if name in self._places:
                    raise damaged(path, f"{key} is also in {self._places[name][0].name}")
                self._places[name], self._shapes[name] = (path, key), tuple(header.get_shape())


def shard_names(checkpoint: Checkpoint) -> list[str]:
    if SINGLE in checkpoint.files:  # transformers prefers it to an index too
        return [SINGLE]
    if INDEX not in checkpoint.files:
        raise InputError(f"{checkpoint.name} has neither {INDEX} nor {SINGLE}, nor {LORA}/. {checkpoint.advice}")
    path = checkpoint.fetch(INDEX) / INDEX
    places = read_json(path, "weight_map")["weight_map"]
    if not isinstance(places, dict) or not all(isinstance(f, str) and Path(f).name == f for f in places.values()):
        raise damaged(path, "its weight_map must name files beside it")
    return sorted(set(places.values()))


def write_shards(folder: Path, layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write `tensors`, which have the names, order and sizes of `layout`, as they are made."""
    block = dict(zip(layout, (end // _SHARD for end in accumulate(t.numel() for t in layout.values())), strict=True))
    count, places, size = len(set(block.values())), {}, 0
    for number, (_, members) in enumerate(groupby(tensors, lambda member: block[member[0]]), start=1):
        file, shard = f"model-{number:05}-of-{count:05}.safetensors", {published_name(n): t for n, t in members}
        write_tensors(folder / file, shard)
        places.update(dict.fromkeys(shard, file))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    write_text(folder / INDEX, json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2) + "\n")
