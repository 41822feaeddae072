"""The small files of a SmolVLA whose expert is new: on a pretrained SmolVLM2, or `smolvla_tiny`.

They are a base model's, without statistics. The loader draws the weights that no file holds.
"""

import json
from pathlib import Path
from typing import Any

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.storage import user_path, write_text
from vla_rl_policies.lerobot.checkpoint import CONFIG, Manifest
from vla_rl_policies.lerobot.tokenizer import tokenizer_folder, write_letter_tokenizer
from vla_rl_policies.smolvla.vlm import ADVICE, COPY, IMAGE_MARKS, VLM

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


def write_fresh_checkpoint(folder: Path, vlm: str, conventions: Conventions, spec: EnvSpec) -> None:
    """With LeRobot's default sizes, on the SmolVLM2 named `vlm`."""
    name = str(user_path(vlm).resolve()) if user_path(vlm).is_dir() else vlm
    VLM.find(vlm)
    _write(folder, tokenizer_folder(vlm, ADVICE), name, _FRESH.format(vlm=vlm), conventions, spec)


def write_tiny_checkpoint(folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
    write_letter_tokenizer(folder / COPY, **IMAGE_MARKS)
    for name, values in ((CONFIG, _TINY_VLM), ("preprocessor_config.json", _TINY_PROCESSOR)):
        write_text(folder / COPY / name, json.dumps(values))
    sizes = {"chunk_size": _CHUNK, "n_action_steps": _CHUNK, "num_steps": 4}
    _write(folder, folder / COPY, COPY, _TINY, conventions, spec, resize_imgs_with_padding=(_TINY_IMAGE,) * 2, **sizes)


def _write(
    folder: Path, tokenizer: Path, vlm: str, caveat: str, conventions: Conventions, spec: EnvSpec, **settings: Any
) -> None:
    from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

    from vla_rl_policies.lerobot.library import write_processors

    states = conventions.state_size(spec)
    padded = {"max_state_dim": max(_PADDED, states), "max_action_dim": max(_PADDED, conventions.action.size)}
    config = SmolVLAConfig(device="cpu", vlm_model_name=str(tokenizer), **padded, **settings)
    write_processors(folder, config, conventions, states, config.resize_imgs_with_padding)
    config.vlm_model_name = vlm
    config.save_pretrained(folder)
    Manifest(conventions, _CHUNK, config.num_steps, "auto", (caveat,)).write(folder, "smolvla")
