"""A checkpoint folder's small files, and which of the large ones it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from vla_rl.contracts import InputError
from vla_rl.policy import MANIFEST, Source, find_folder, list_files, policy_kind, require_kind
from vla_rl.storage import read_json
from vla_rl_policies.openvla.architecture import CONFIG, PROCESSOR, Architecture
from vla_rl_policies.openvla.manifest import L1, PARALLEL, SEQUENTIAL, Manifest
from vla_rl_policies.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_model

STATISTICS = "dataset_statistics.json"
ACTION_HEAD, PROPRIO = "action_head", "proprio_projector"
LORA = "lora_adapter"
"""OFT's training saves it in every checkpoint. Where it saves weights too, it has merged it into them."""

_CARRIED = (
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
_SMALL_FILES = (*_CARRIED, STATISTICS, MANIFEST, f"{LORA}/{ADAPTER_CONFIG}")
_VARIANTS = {"vision_backbone*.pt": "FiLM", "noisy_action_projector*.pt": "a diffusion head"}


@dataclass(frozen=True)
class Checkpoint:
    source: str  # a folder or a Hub name
    name: str  # for messages
    advice: str
    folder: Path
    files: tuple[str, ...]  # all that it has, downloaded or not
    architecture: Architecture
    statistics: dict[str, Any]  # by dataset, as stored
    carried: dict[str, bytes]  # config, tokenizer, processor and code: copied by `save`, and never run
    manifest: Manifest | None  # None: another library wrote the folder
    base: "Checkpoint | None" = None  # holds the weights, if this one has only `LORA`

    @classmethod
    def find(cls, source: str, kind: str, for_sft: bool) -> "Checkpoint":
        """Read a folder or a Hub repository as a `kind`, leaving its weights undownloaded."""
        folder = find_folder(source, _SMALL_FILES, advice(kind))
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
            name, help_to_find = base_model(folder / LORA)
            find_folder(name, [CONFIG], help_to_find)
            base = cls.find(name, policy_kind(name), for_sft=False)
        architecture = base.architecture if base else Architecture.read(folder)
        # A fine-tune's config still holds the statistics of the base model's datasets.
        if (folder / STATISTICS).exists():
            statistics = read_json(folder / STATISTICS)
        else:
            statistics = {} if base else read_json(folder / CONFIG).get("norm_stats") or {}
        carried = {file.name: file.read_bytes() for each in _CARRIED for file in folder.glob(each) if file.is_file()}
        carried, manifest = (base.carried if base else {}) | carried, Manifest.read(folder)
        return cls(source, source, advice(kind), folder, files, architecture, statistics, carried, manifest, base)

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
        """What loading reads, given the files of the backbone's `weights`."""
        parts = [file for name in (ACTION_HEAD, PROPRIO) if (file := self.part(name))]
        return (Source("path", "the checkpoint", self.source, (*_SMALL_FILES, *weights, *parts)),)

    def fetch(self, *files: str) -> Path:
        """The folder, once `files` are downloaded."""
        return find_folder(self.source, files, self.advice)


def advice(kind: str) -> str:
    return (
        "Give policy.path= a checkpoint in OpenVLA's layout, "
        f"or try the same code on small random weights with policy={kind}_tiny."
    )
