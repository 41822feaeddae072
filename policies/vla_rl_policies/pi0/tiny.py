"""What `policy=pi0_tiny` and `policy=pi05_tiny` are: small, and drawn so that they can learn to see in minutes."""

import re
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl_policies.lerobot.checkpoint import Manifest
from vla_rl_policies.pi0.sizes import Sizes

_SIZES = Sizes(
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
_MIN_PERIOD = 1.0  # of the time's embedding; π0's 0.004 is noise to so narrow an expert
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
    from vla_rl_policies.pi0.random_checkpoint import write_random_weights, write_small_files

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
    write_random_weights(folder, config, _SIZES, _shape)
    Manifest(conventions, horizon, _DENOISING_STEPS, "auto", (_CAVEAT.format(kind),)).write(folder, kind)


def _shape(name: str, weight: Tensor, generator: torch.Generator) -> Tensor:
    if name.endswith("patch_embedding.weight"):
        weight = _colour_filters(weight.shape, generator)
    elif name.endswith("action_time_mlp_out.bias"):  # so that the first queries depend less on the noise
        weight = 0.5 * torch.randn(weight.shape, generator=generator)
    return weight * next((gain for pattern, gain in _GAINS.items() if re.search(pattern, name)), 1.0)


def _colour_filters(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Random, smooth, of unit norm, blind to grey and nearly so to a plain background."""
    coarse = torch.randn((*shape[:2], 3, 3), generator=generator)
    filters = functional.interpolate(coarse, shape[2:], mode="bilinear", align_corners=True)
    filters = filters - filters.mean(1, keepdim=True)
    filters = filters - 0.7 * filters.mean((2, 3), keepdim=True)
    return functional.normalize(filters.flatten(1)).view(shape)
