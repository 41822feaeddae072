"""Checkpoints in the published layout, with seeded random weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi0.processor_pi0 import make_pi0_pre_post_processors
from torch import Tensor, nn

from vla_rl.contracts import Conventions
from vla_rl.contracts.episode import derive_seed
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.checkpoint import WEIGHTS
from vla_rl_policies.pi0.pipeline import ACTION, POSTPROCESSOR, PREPROCESSOR, STATE
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.pi0.tokenizer import write_letter_tokenizer
from vla_rl_policies.pi0.weights import write_weights

Statistics = Mapping[str, Sequence[float]]
"""`mean` and `std`, by coordinate."""


def write_random_checkpoint(
    folder: Path,
    conventions: Conventions,
    state: Statistics,
    action: Statistics,
    sizes: Sizes | None = None,
    **settings: Any,
) -> None:
    """Fill `folder`, tokenizer included. `settings` are those of LeRobot's config."""
    write_letter_tokenizer(folder / "tokenizer")
    config = PI0Config(device="cpu", text_tokenizer_name=str(folder / "tokenizer"), **settings)
    image = PolicyFeature(FeatureType.VISUAL, (3, *config.image_resolution))
    config.input_features = {camera.key: image for camera in conventions.cameras.values()}
    config.input_features[STATE] = PolicyFeature(FeatureType.STATE, (len(state["mean"]),))
    config.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (len(action["mean"]),))}
    config.validate_features()

    statistics = {
        key: {name: torch.tensor(numbers) for name, numbers in values.items()}
        for key, values in ((STATE, state), (ACTION, action))
    }
    pipelines = make_pi0_pre_post_processors(config, statistics)
    for pipeline, name in zip(pipelines, (PREPROCESSOR, POSTPROCESSOR), strict=True):
        pipeline.save_pretrained(folder, config_filename=name)
    config.text_tokenizer_name = "tokenizer"  # the folder may move
    config.save_pretrained(folder)
    if sizes is not None:
        sizes.write(folder)

    network = internals.build_on_meta(config, sizes)
    write_weights(folder / WEIGHTS, {name: _draw(network, name, config.dtype) for name in network.state_dict()})


def _draw(network: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Matrices that keep activations at unit scale, and norms that start as the identity."""
    shape = network.get_parameter(name).shape
    if len(shape) == 1:
        # Gemma's norms scale by 1 + weight, so only a LayerNorm's weight starts at one.
        module, _, kind = name.rpartition(".")
        is_gain = kind == "weight" and isinstance(network.get_submodule(module), nn.LayerNorm)
        return torch.full(shape, float(is_gain), dtype=dtype)
    generator = torch.Generator().manual_seed(derive_seed("pi0", name))
    return torch.empty(shape, dtype=dtype).normal_(std=shape[1:].numel() ** -0.5, generator=generator)
