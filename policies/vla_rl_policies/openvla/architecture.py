"""What `config.json` and `preprocessor_config.json` say about the model, read without transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import InputError
from vla_rl.storage import damaged, read_json
from vla_rl_policies.openvla.manifest import is_count

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
TOWERS = ("vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224")
TOWER_SIZES = "vla_rl_tower_sizes"
"""Our addition to the config of a small model, whose towers OpenVLA's config cannot describe."""

_SIZES = {"patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio"}


@dataclass(frozen=True)
class Architecture:
    image_size: int
    tower_sizes: dict[str, int]  # timm's arguments for both towers; empty at full size
    text: dict[str, Any]  # Llama's config
    action_ids: range  # the end of the unpadded vocabulary. The last id is the lowest bin.
    mean: np.ndarray  # [2, 3]: by tower and colour, of pixels in [0, 1]
    std: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> "Architecture":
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


def _colour_statistics(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The processor applies `tvf_normalize_params`, which are `means` and `stds` rounded to bfloat16."""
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
