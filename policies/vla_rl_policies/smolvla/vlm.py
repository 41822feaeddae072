"""The SmolVLM2 repository that a SmolVLA checkpoint names. LeRobot's config leaves the model's sizes to it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.contracts import InputError
from vla_rl.policy import Source, find_folder
from vla_rl.storage import read_json, write_text
from vla_rl_policies.lerobot.checkpoint import CONFIG, WEIGHTS, Checkpoint
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.precision import config_in_float32

DEFAULT_VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
IMAGE_MARKS = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
COPY = "vlm"
"""The folder in a saved policy that stands in for the repository, without weights."""

FILES = (CONFIG, "preprocessor_config.json", "processor_config.json")
ADVICE = f"Give policy.vlm= a Hub name such as {DEFAULT_VLM}, or a folder that holds a copy."
_TEXT_LAYER = re.compile(r"text_model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class VLM:
    folder: Path
    files: dict[str, dict[str, Any]]  # by name: its config and those of its processor

    @classmethod
    def find(cls, name: str) -> "VLM":
        """Leaves its weights undownloaded."""
        folder = find_folder(name, FILES, ADVICE)
        files = {file: read_json(folder / file) for file in FILES if (folder / file).exists()}
        if files.get(CONFIG, {}).get("model_type") != "smolvlm":
            raise InputError(f"'{name}' is not a SmolVLM2: it has no {CONFIG} of the model_type smolvlm. {ADVICE}")
        return cls(folder, files)

    def save(self, folder: Path, tokenizer: Any) -> None:
        """Write `COPY`. It says float32, so that LeRobot can be made to load an expert without rounding it."""
        tokenizer.save_pretrained(folder / COPY)
        for name, values in {**self.files, CONFIG: config_in_float32(self.files[CONFIG])}.items():
            write_text(folder / COPY / name, json.dumps(values, indent=2) + "\n")


def vlm_source(checkpoint: Checkpoint, setting: str | None) -> Source:
    """`policy.vlm`, else the checkpoint's own copy, else the one that it names."""
    own = str(checkpoint.folder / COPY) if (checkpoint.folder / COPY).is_dir() else None
    name = setting or own or str(checkpoint.config.get("vlm_model_name", DEFAULT_VLM))
    return Source("vlm", "the VLM's settings", name, FILES, ADVICE)


def find_vlm_weights(name: str, layers: int) -> WeightsFile:
    """The weights of the repository, without the language model's layers beyond the first `layers`."""
    path = find_folder(name, [WEIGHTS], ADVICE) / WEIGHTS
    if not path.is_file():
        raise InputError(f"'{name}' has no {WEIGHTS}; weights in several files are not read. {ADVICE}")
    return WeightsFile(path, lambda key: None if (at := _TEXT_LAYER.search(key)) and int(at[1]) >= layers else key)
