"""What is specific to SmolVLA checkpoints: the SmolVLM2 that each names, and the files of a model with a new expert.

A new model's files are those of a base model, without statistics. The loader draws the weights that no file holds.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.policy import Source, find_folder
from vla_rl.storage import read_json, user_path, write_text
from vla_rl_policies.lerobot.checkpoint import CONFIG, WEIGHTS, LeRobotCheckpoint, LeRobotManifest
from vla_rl_policies.lerobot.tokenizer import tokenizer_folder, write_letter_tokenizer
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.precision import config_in_float32

DEFAULT_VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
IMAGE_MARKS = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
COPY = "vlm"
"""The folder in which a saved policy keeps a copy of the SmolVLM2 repository, without its weights."""

FILES = (CONFIG, "preprocessor_config.json", "processor_config.json")
ADVICE = f"Give policy.vlm= a Hub name such as {DEFAULT_VLM}, or a folder that holds a copy."
_TEXT_LAYER = re.compile(r"text_model\.layers\.(\d+)\.")

_CHUNK = 10
_PADDED = 32  # SmolVLA's width of states and actions
_FRESH = "The expert starts from random weights on {vlm}. It has none of SmolVLA's pre-training on robot data."
_TINY = "smolvla_tiny starts from small random weights. It tries SmolVLA's code; its scores say nothing about SmolVLA."

_TINY_IMAGE = 64  # pixels: 8 × 8 patches, shuffled into 4 × 4 tokens
_TINY_VLM = {
    "model_type": "smolvlm",
    "scale_factor": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "llama",
        "vocab_size": 1536,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    "vision_config": {
        "image_size": _TINY_IMAGE,
        "patch_size": 8,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
}
_TINY_PROCESSOR = {"processor_class": "SmolVLMProcessor", "image_processor_type": "SmolVLMImageProcessor"}


@dataclass(frozen=True)
class VLMFiles:
    """The config files of a SmolVLM2 repository. LeRobot takes the model's sizes from them."""

    folder: Path
    files: dict[str, dict[str, Any]]  # by name: its config and those of its processor

    @classmethod
    def find(cls, name: str) -> "VLMFiles":
        """Read a folder or a Hub repository, without downloading its weights."""
        folder = find_folder(name, FILES, ADVICE)
        files = {file: read_json(folder / file) for file in FILES if (folder / file).exists()}
        if files.get(CONFIG, {}).get("model_type") != "smolvlm":
            raise InputError(f"'{name}' is not a SmolVLM2: it has no {CONFIG} of the model_type smolvlm. {ADVICE}")
        return cls(folder, files)

    def save(self, folder: Path, tokenizer: Any) -> None:
        """Write the folder `COPY`. Its config says float32, so that LeRobot can load an expert without rounding it."""
        tokenizer.save_pretrained(folder / COPY)
        for name, values in {**self.files, CONFIG: config_in_float32(self.files[CONFIG])}.items():
            write_text(folder / COPY / name, json.dumps(values, indent=2) + "\n")


def vlm_source(checkpoint: LeRobotCheckpoint, setting: str | None) -> Source:
    """Choose `policy.vlm`, else the checkpoint's own copy, else the repository that the checkpoint names."""
    own = str(checkpoint.folder / COPY) if (checkpoint.folder / COPY).is_dir() else None
    name = setting or own or str(checkpoint.config.get("vlm_model_name", DEFAULT_VLM))
    return Source("vlm", "the VLM's settings", name, FILES, ADVICE)


def find_vlm_weights(name: str, layers: int) -> WeightsFile:
    """Open the weights of the repository `name`, with only the first `layers` of its language model."""
    path = find_folder(name, [WEIGHTS], ADVICE) / WEIGHTS
    if not path.is_file():
        raise InputError(f"'{name}' has no {WEIGHTS}; weights in several files are not read. {ADVICE}")
    return WeightsFile(path, lambda key: None if (at := _TEXT_LAYER.search(key)) and int(at[1]) >= layers else key)


def write_fresh_checkpoint(folder: Path, vlm: str, conventions: Conventions, spec: EnvSpec) -> None:
    """Write all but the weights of a new expert of LeRobot's default sizes, on the SmolVLM2 named `vlm`."""
    name = str(user_path(vlm).resolve()) if user_path(vlm).is_dir() else vlm
    VLMFiles.find(vlm)
    _write(folder, tokenizer_folder(vlm, ADVICE), name, _FRESH.format(vlm=vlm), conventions, spec)


def write_tiny_checkpoint(folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
    """Write all but the weights of `smolvla_tiny`."""
    write_letter_tokenizer(folder / COPY, **IMAGE_MARKS)
    for name, values in ((CONFIG, _TINY_VLM), ("preprocessor_config.json", _TINY_PROCESSOR)):
        write_text(folder / COPY / name, json.dumps(values))
    sizes = {"chunk_size": _CHUNK, "n_action_steps": _CHUNK, "num_steps": 4}
    _write(folder, folder / COPY, COPY, _TINY, conventions, spec, resize_imgs_with_padding=(_TINY_IMAGE,) * 2, **sizes)


def _write(
    folder: Path, tokenizer: Path, vlm: str, caveat: str, conventions: Conventions, spec: EnvSpec, **settings: Any
) -> None:
    from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

    from vla_rl_policies.lerobot.network import write_processors

    states = conventions.state_size(spec)
    padded = {"max_state_dim": max(_PADDED, states), "max_action_dim": max(_PADDED, conventions.action.size)}
    config = SmolVLAConfig(device="cpu", vlm_model_name=str(tokenizer), **padded, **settings)
    write_processors(folder, config, conventions, states, config.resize_imgs_with_padding)
    config.vlm_model_name = vlm
    config.save_pretrained(folder)
    LeRobotManifest(conventions, _CHUNK, config.num_steps, "auto", (caveat,)).write(folder, "smolvla")
