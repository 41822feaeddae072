"""OpenVLA's checkpoint layout: its small files, read without transformers, and its sharded weights."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatch
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vla_rl.contracts import Conventions, InputError
from vla_rl.policy import MANIFEST, Source, find_folder, list_files, policy_kind, require_kind
from vla_rl.storage import check_shapes, damaged, read_json, read_tensors, write_json, write_tensors, write_text
from vla_rl_policies.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTERS, PeftAdapter, peft_base_model
from vla_rl_policies.precision import PRECISIONS

SEQUENTIAL, PARALLEL, L1 = "openvla", "openvla_oft", "openvla_oft_l1"
CAUSAL, BIDIRECTIONAL = "causal", "bidirectional"

Grippers = Mapping[int, tuple[float, float]]
"""The action values that open and close each gripper, by the gripper's coordinate."""

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
TOWERS = ("vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224")
TOWER_SIZES = "vla_rl_tower_sizes"
"""A key that vla-rl adds to the config of a small model, whose towers OpenVLA's config cannot describe."""

_SIZES = {"patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio"}

STATISTICS = "dataset_statistics.json"
ACTION_HEAD, PROPRIO = "action_head", "proprio_projector"
LORA = "lora_adapter"
"""OFT's training saves this folder in every checkpoint. If it saves weights too, the adapter is merged into them."""

_COPIED_FILES = (
    CONFIG,
    PROCESSOR,
    "processor_config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.py",
    "LICENSE*",
)
_SMALL_FILES = (*_COPIED_FILES, STATISTICS, MANIFEST, f"{LORA}/{ADAPTER_CONFIG}")
_VARIANTS = {"vision_backbone*.pt": "FiLM", "noisy_action_projector*.pt": "a diffusion head"}

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
LM_HEAD = "language_model.lm_head.weight"

_SHARD = 1_000_000_000  # weights: 2 GB in bfloat16
_FLOATS = ("F64", "F32", "F16", "BF16")
_CRITIC = "value_head."  # RLinf saves its critic among the policy's weights


@dataclass(frozen=True)
class OpenVLAManifest:
    """The content of vla_rl.json: what OpenVLA's files cannot state. Its `caveats` are saved with the weights.

    The model sees the cameras of `conventions` in their order.
    """

    kind: str
    conventions: Conventions
    horizon: int
    chunk: int
    attention: str
    jpeg: bool = True  # whether frames go through JPEG, as those of the RLDS datasets did
    crop: float = 0.9  # the share of a frame's area that is kept: the training crops' size
    statistics: str | None = None  # None: the suite's, or the only ones
    precision: str = "auto"
    caveats: tuple[str, ...] = ()
    continuous: tuple[int, ...] = ()  # grippers that take any value, and so are scaled like other coordinates

    @property
    def two_state_grippers(self) -> Grippers:
        return {index: ends for index, ends in self.conventions.action.grippers.items() if index not in self.continuous}

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "OpenVLAManifest | None":
        path = folder / MANIFEST
        if not path.exists():
            return None
        names = [field.name for field in fields(cls)]
        values = {"continuous": [], **read_json(path, *(name for name in names if name != "continuous"))}
        sequential = values["kind"] == SEQUENTIAL
        valid = {
            "horizon": is_count(values["horizon"]) and (values["horizon"] == 1 or not sequential),
            "chunk": is_count(values["chunk"]),
            "attention": values["attention"] in ((CAUSAL,) if sequential else (CAUSAL, BIDIRECTIONAL)),
            "jpeg": isinstance(values["jpeg"], bool),
            "crop": isinstance(values["crop"], int | float) and 0 < values["crop"] <= 1,
            "statistics": isinstance(values["statistics"], str | None),
            "precision": values["precision"] in PRECISIONS,
            "caveats": isinstance(values["caveats"], list),
            "continuous": isinstance(values["continuous"], list),
        }
        if wrong := [f"{name} is {values[name]!r}" for name, good in valid.items() if not good]:
            raise damaged(path, ", ".join(wrong))
        values["conventions"] = Conventions.from_dict(values["conventions"], str(path))
        values["caveats"], values["continuous"] = tuple(values["caveats"]), tuple(values["continuous"])
        return cls(**{name: values[name] for name in names})


@dataclass(frozen=True)
class OpenVLAArchitecture:
    """What config.json and preprocessor_config.json say about the model."""

    image_size: int
    tower_sizes: dict[str, int]  # timm's arguments for both towers; empty at full size
    text: dict[str, Any]  # Llama's config
    action_ids: range  # the end of the unpadded vocabulary. The last id is the lowest bin.
    mean: np.ndarray  # [2, 3]: by tower and colour, of pixels in [0, 1]
    std: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> "OpenVLAArchitecture":
        path = folder / CONFIG
        config = read_json(path, "timm_model_ids", "image_sizes", "text_config")
        text = config["text_config"] if isinstance(config["text_config"], dict) else {}
        for what, found, supported in (
            ("vision towers", config["timm_model_ids"], list(TOWERS)),
            ("language model", text.get("model_type"), "llama"),
        ):
            if found != supported:
                raise InputError(
                    f"{path} has the {what} {found}, and only {supported} can be loaded. "
                    "Use a checkpoint that derives from openvla/openvla-7b."
                )
        sides, sizes = config["image_sizes"], config.get(TOWER_SIZES, {})
        if not (isinstance(sides, list) and len(sides) == 2 and sides[0] == sides[1] and is_count(sides[0])):
            raise damaged(path, f"image_sizes is {sides}, not two equal sizes")
        if not (isinstance(sizes, dict) and set(sizes) <= _SIZES and all(map(is_count, sizes.values()))):
            raise damaged(path, f"{TOWER_SIZES} is {sizes}")
        counts = text.get("vocab_size"), config.get("pad_to_multiple_of", 64), config.get("n_action_bins", 256)
        vocabulary, padding, bins = counts
        if not (all(map(is_count, counts)) and 1 < bins < vocabulary - padding):
            raise damaged(path, f"vocab_size, pad_to_multiple_of and n_action_bins are {counts}")
        action_ids = range(vocabulary - padding - bins, vocabulary - padding)
        return cls(sides[0], sizes, text, action_ids, *_colour_statistics(folder / PROCESSOR))


@dataclass(frozen=True)
class OpenVLACheckpoint:
    """All of a checkpoint but its weights."""

    source: str  # a folder or a Hub name
    name: str  # for messages
    advice: str
    folder: Path
    files: tuple[str, ...]  # all that it has, downloaded or not
    architecture: OpenVLAArchitecture
    statistics: dict[str, Any]  # by dataset, as stored
    copied_files: dict[str, bytes]  # config, tokenizer, processor and code: copied by `save`, and never run
    manifest: OpenVLAManifest | None  # None: another library wrote the folder
    base: "OpenVLACheckpoint | None" = None  # holds the weights, if this one has only `LORA`

    @classmethod
    def find(cls, source: str, kind: str, for_sft: bool) -> "OpenVLACheckpoint":
        """Read a folder or a Hub repository as a policy of this `kind`, without downloading its weights."""
        folder = find_folder(source, _SMALL_FILES, path_advice(kind))
        files = tuple(list_files(source))
        for pattern, variant in _VARIANTS.items():
            if found := [file for file in files if fnmatch(file, pattern)]:
                raise InputError(
                    f"{source} is OpenVLA-OFT with {variant} (it has {found[0]}), which cannot be loaded. "
                    "Use a checkpoint with the discrete or the L1 head, and without FiLM."
                )
        # Discrete OFT can look just like OpenVLA, and fine-tuning may give either a new L1 head.
        alike = {PARALLEL: [SEQUENTIAL], L1: [SEQUENTIAL, PARALLEL] if for_sft else []}.get(kind, [])
        require_kind(source, kind, *([] if (folder / MANIFEST).exists() else alike))
        base = None
        if f"{LORA}/{ADAPTER_WEIGHTS}" in files and not any(fnmatch(file, "model*.safetensors") for file in files):
            name, help_to_find = peft_base_model(folder / LORA)
            find_folder(name, [CONFIG], help_to_find)
            base = cls.find(name, policy_kind(name), for_sft=False)
        architecture = base.architecture if base else OpenVLAArchitecture.read(folder)
        # A fine-tune's config still holds the statistics of the base model's datasets.
        if (folder / STATISTICS).exists():
            statistics = read_json(folder / STATISTICS)
        else:
            statistics = {} if base else read_json(folder / CONFIG).get("norm_stats") or {}
        copied_files = {
            file.name: file.read_bytes() for each in _COPIED_FILES for file in folder.glob(each) if file.is_file()
        }
        if base:
            copied_files = base.copied_files | copied_files
        manifest = OpenVLAManifest.read(folder)
        return cls(
            source, source, path_advice(kind), folder, files, architecture, statistics, copied_files, manifest, base
        )

    def part(self, name: str) -> str | None:
        """The file of OFT's `ACTION_HEAD` or `PROPRIO`, if there is one."""
        found = sorted(file for file in self.files if file == f"{name}.safetensors" or fnmatch(file, f"{name}*.pt"))
        if len(found) > 1:
            raise InputError(
                f"{self.name} has several files for its {name}: {', '.join(found)}. "
                "Keep only the one that was saved with its weights."
            )
        return found[0] if found else None

    def sources(self, weights: Sequence[str]) -> tuple[Source, ...]:
        """The files that loading reads, given those of the backbone's `weights`."""
        parts = [file for name in (ACTION_HEAD, PROPRIO) if (file := self.part(name))]
        return (Source("path", "the checkpoint", self.source, (*_SMALL_FILES, *weights, *parts)),)

    def fetch(self, *files: str) -> Path:
        """Download `files` if need be, and return the folder."""
        return find_folder(self.source, files, self.advice)


class Shards:
    """A strict reader of sharded weights, one tensor at a time. Opening downloads them and reads only the headers."""

    def __init__(self, checkpoint: OpenVLACheckpoint) -> None:
        self._locations: dict[str, tuple[Path, str]] = {}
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
        targets = model.state_dict()
        check_shapes(self._folder, self._shapes, {published_name(name): tuple(t.shape) for name, t in targets.items()})
        for path in {path for path, _ in self._locations.values()}:
            read_tensors(path)  # verifies the checksum, if it has one
        model.load_state_dict({name: self.read(name, t.dtype, device) for name, t in targets.items()}, assign=True)

    def read(self, name: str, dtype: torch.dtype, device: torch.device, rows: range | None = None) -> Tensor:
        """Read the model's weight `name`, or only some of its `rows`, with any PEFT adapter merged."""
        # Mapped pages count as resident until the file is closed, so it is opened for each tensor.
        path, key = self._locations[published_name(name)]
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
                if name in self._locations:
                    raise damaged(path, f"{key} is also in {self._locations[name][0].name}")
                self._locations[name], self._shapes[name] = (path, key), tuple(header.get_shape())


def shard_names(checkpoint: OpenVLACheckpoint) -> list[str]:
    if SINGLE in checkpoint.files:  # transformers prefers it to an index too
        return [SINGLE]
    if INDEX not in checkpoint.files:
        raise InputError(f"{checkpoint.name} has neither {INDEX} nor {SINGLE}, nor {LORA}/. {checkpoint.advice}")
    path = checkpoint.fetch(INDEX) / INDEX
    weight_map = read_json(path, "weight_map")["weight_map"]
    if not isinstance(weight_map, dict) or not all(
        isinstance(f, str) and Path(f).name == f for f in weight_map.values()
    ):
        raise damaged(path, "its weight_map must name files beside it")
    return sorted(set(weight_map.values()))


def write_shards(folder: Path, layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write `tensors` in shards as they arrive, then the index. They have the names, order and sizes of `layout`."""
    block = dict(zip(layout, (end // _SHARD for end in accumulate(t.numel() for t in layout.values())), strict=True))
    count, weight_map, size = len(set(block.values())), {}, 0
    for number, (_, members) in enumerate(groupby(tensors, lambda member: block[member[0]]), start=1):
        file, shard = f"model-{number:05}-of-{count:05}.safetensors", {published_name(n): t for n, t in members}
        write_tensors(folder / file, shard)
        weight_map.update(dict.fromkeys(shard, file))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    write_text(
        folder / INDEX, json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2) + "\n"
    )


def published_name(name: str) -> str:
    """Map timm's name to the stored one. OpenVLA renames "gamma", since old transformers rewrote such keys."""
    return name.replace(".gamma", ".scale_factor")


def path_advice(kind: str) -> str:
    return (
        "Give policy.path= a checkpoint in OpenVLA's layout, "
        f"or try the same code on small random weights with policy={kind}_tiny."
    )


def is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _colour_statistics(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read each tower's mean and std. The processor uses `tvf_normalize_params`, which are rounded to bfloat16."""
    processor = read_json(path)
    try:
        if towers := processor.get("tvf_normalize_params"):
            processor = {f"{name}s": [tower[name] for tower in towers] for name in ("mean", "std")}
        mean, std = np.array([processor["means"], processor["stds"]], np.float32).reshape(2, len(TOWERS), 3)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, "it lacks each tower's mean and std") from error
    if not (np.isfinite(mean).all() and (std > 0).all()):
        raise damaged(path, "a mean is not finite, or a std is not positive")
    return mean, std
