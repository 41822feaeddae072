"""Checkpoints in the published layout with seeded random weights, such as those of `pi0_tiny` and `pi05_tiny`."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.contracts import Conventions, EnvSpec, derive_seed, usable_cores
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, LeRobotManifest
from vla_rl_policies.lerobot.network import write_processors
from vla_rl_policies.lerobot.statistics import Statistics
from vla_rl_policies.lerobot.tokenizer import write_letter_tokenizer
from vla_rl_policies.pi0.checkpoint import PiSizes, write_weights
from vla_rl_policies.pi0.network import CONFIGS, build_on_meta

_SIZES = PiSizes(
    vocabulary=1536,
    vision_width=32,
    vision_depth=1,
    language_width=32,
    expert_width=64,
    depth=2,
    head_size=16,
)
_IMAGE = 28  # pixels: 2 × 2 patches
_HORIZON = 10
_DENOISING_STEPS = 4
_MIN_PERIOD = 1.0  # of the time embedding; with π0's 0.004, so narrow an expert sees only noise
_CAVEAT = "{0}_tiny starts from small random weights. It tries {0}'s code; its scores say nothing about {0}."

# A few pixels and one word decide the action. At unit scale they drown in the layers' own random outputs.
_GAINS = {
    r"(patch|position)_embedding\.weight": 5.0,
    r"down_proj|fc2|self_attn\.out_proj|language_model.*o_proj": 0.3,
    r"gemma_expert.*o_proj": 3.0,
    r"action_out_proj": 0.1,
}


def write_tiny_checkpoint(
    folder: Path, kind: str, conventions: Conventions, spec: EnvSpec, horizon: int | None
) -> None:
    """Write a model that is small enough, and initialised suitably, to learn from pixels in minutes."""

    states, horizon = conventions.state_size(spec), horizon or _HORIZON
    config = write_small_files(
        folder,
        kind,
        conventions,
        states,
        image_resolution=(_IMAGE, _IMAGE),
        chunk_size=horizon,
        n_action_steps=horizon,
        num_inference_steps=_DENOISING_STEPS,
        min_period=_MIN_PERIOD,
        max_state_dim=states + 1,  # padded, as in π0, but only a little
        max_action_dim=conventions.action.size + 1,
    )
    write_random_weights(folder, config, _SIZES, _adjust_weight)
    LeRobotManifest(conventions, horizon, _DENOISING_STEPS, "auto", (_CAVEAT.format(kind),)).write(folder, kind)


def write_small_files(
    folder: Path,
    kind: str,
    conventions: Conventions,
    state_size: int,
    statistics: Mapping[str, Statistics] | None = None,
    **settings: Any,
) -> Any:
    """Write all but the weights, with a generated tokenizer. Returns LeRobot's config, built from `settings`."""
    write_letter_tokenizer(folder / "tokenizer")
    config = CONFIGS[kind](device="cpu", text_tokenizer_name=str(folder / "tokenizer"), **settings)
    write_processors(folder, config, conventions, state_size, config.image_resolution, statistics)
    config.text_tokenizer_name = "tokenizer"  # the folder may move
    config.save_pretrained(folder)
    return config


def write_random_weights(
    folder: Path,
    config: Any,
    sizes: PiSizes | None,
    adjust: Callable[[str, Tensor, torch.Generator], Tensor] | None = None,
) -> None:
    """Write seeded weights for LeRobot's `config`. `adjust(name, weight, generator)` may change each one."""
    if sizes is not None:
        sizes.write(folder)
    network = build_on_meta(config, sizes)

    def draw(name: str) -> tuple[str, Tensor]:
        generator = torch.Generator().manual_seed(derive_seed("pi0", name))
        weight = _draw(network, name, config.dtype, generator)
        return name, adjust(name, weight, generator) if adjust else weight

    with ThreadPoolExecutor(usable_cores()) as threads:  # one draw uses one core
        write_weights(folder / WEIGHTS, threads.map(draw, network.state_dict()))


def _adjust_weight(name: str, weight: Tensor, generator: torch.Generator) -> Tensor:
    if name.endswith("patch_embedding.weight"):
        weight = _colour_filters(weight.shape, generator)
    elif name.endswith("action_time_mlp_out.bias"):  # so that the first queries depend less on the noise
        weight = 0.5 * torch.randn(weight.shape, generator=generator)
    return weight * next((gain for pattern, gain in _GAINS.items() if re.search(pattern, name)), 1.0)


def _colour_filters(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Random smooth filters of unit norm, which ignore grey and respond little to a plain background."""
    coarse = torch.randn((*shape[:2], 3, 3), generator=generator)
    filters = functional.interpolate(coarse, shape[2:], mode="bilinear", align_corners=True)
    filters = filters - filters.mean(1, keepdim=True)
    filters = filters - 0.7 * filters.mean((2, 3), keepdim=True)
    return functional.normalize(filters.flatten(1)).view(shape)


def _draw(network: nn.Module, name: str, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Draw one weight. Matrices keep activations at unit scale, and norms start as the identity."""
    shape = network.get_parameter(name).shape
    if len(shape) == 1:
        # Gemma's norms scale by 1 + weight, so only a LayerNorm's weight starts at one.
        module, _, kind = name.rpartition(".")
        is_gain = kind == "weight" and isinstance(network.get_submodule(module), nn.LayerNorm)
        return torch.full(shape, float(is_gain), dtype=dtype)
    return torch.empty(shape, dtype=dtype).normal_(std=shape[1:].numel() ** -0.5, generator=generator)
