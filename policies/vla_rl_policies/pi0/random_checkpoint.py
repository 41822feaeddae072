"""Checkpoints in the published layout, with seeded random weights."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.contracts import Conventions, derive_seed, usable_cores
from vla_rl_policies.lerobot.checkpoint import WEIGHTS
from vla_rl_policies.lerobot.library import write_processors
from vla_rl_policies.lerobot.statistics import Statistics
from vla_rl_policies.lerobot.tokenizer import write_letter_tokenizer
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.pi0.weights import write_weights


def write_small_files(
    folder: Path,
    kind: str,
    conventions: Conventions,
    state_size: int,
    statistics: Mapping[str, Statistics] | None = None,
    **settings: Any,
) -> Any:
    """All but the weights, tokenizer included. Returns LeRobot's config, whose `settings` these are."""
    write_letter_tokenizer(folder / "tokenizer")
    config = internals.CONFIGS[kind](device="cpu", text_tokenizer_name=str(folder / "tokenizer"), **settings)
    write_processors(folder, config, conventions, state_size, config.image_resolution, statistics)
    config.text_tokenizer_name = "tokenizer"  # the folder may move
    config.save_pretrained(folder)
    return config


def write_random_weights(
    folder: Path,
    config: Any,
    sizes: Sizes | None,
    adjust: Callable[[str, Tensor, torch.Generator], Tensor] | None = None,
) -> None:
    """`adjust` may change each weight, given its name."""
    if sizes is not None:
        sizes.write(folder)
    network = internals.build_on_meta(config, sizes)

    def draw(name: str) -> tuple[str, Tensor]:
        generator = torch.Generator().manual_seed(derive_seed("pi0", name))
        weight = _draw(network, name, config.dtype, generator)
        return name, adjust(name, weight, generator) if adjust else weight

    with ThreadPoolExecutor(usable_cores()) as threads:  # one draw uses one core
        write_weights(folder / WEIGHTS, threads.map(draw, network.state_dict()))


def _draw(network: nn.Module, name: str, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Matrices that keep activations at unit scale, and norms that start as the identity."""
    shape = network.get_parameter(name).shape
    if len(shape) == 1:
        # Gemma's norms scale by 1 + weight, so only a LayerNorm's weight starts at one.
        module, _, kind = name.rpartition(".")
        is_gain = kind == "weight" and isinstance(network.get_submodule(module), nn.LayerNorm)
        return torch.full(shape, float(is_gain), dtype=dtype)
    return torch.empty(shape, dtype=dtype).normal_(std=shape[1:].numel() ** -0.5, generator=generator)
