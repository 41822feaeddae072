"""Building and running LeRobot 0.7.1's Diffusion Policy. This module holds its private names and one scoped patch."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import torchvision
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.utils.constants import OBS_IMAGES, OBS_STATE
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from vla_rl.policy import NoiseSchedule
from vla_rl_policies.lerobot.network import enable_checkpointing


def build_on_meta(config: Any, widths: Sequence[int] | None) -> DiffusionPolicy:
    """Build LeRobot's policy on the meta device. `widths` are those of a narrow ResNet's stages."""
    plain = copy.deepcopy(config)
    plain.pretrained_backbone_weights = None  # torchvision would download what the checkpoint then overwrites
    plain.compile_model = plain.gradient_checkpointing = False
    with torch.device("meta"), _narrowed(plain.vision_backbone, widths):
        return DiffusionPolicy(plain).eval()


def get_encoder(network: DiffusionPolicy) -> nn.Module:
    """The ResNet and spatial softmax of every camera."""
    return network.diffusion.rgb_encoder


def resize(network: DiffusionPolicy, frames: Tensor) -> Tensor:
    """Resize `[B, 3, H, W]` to the checkpoint's `resize_shape`, if it has one, as every camera's encoder does."""
    first = _first_encoder(network)
    return frames if first.resize is None else first.resize(frames)


def resize_and_crop(network: DiffusionPolicy, frames: Tensor) -> Tensor:
    """Return frames `[B, 3, H, W]` as they reach the ResNet."""
    first, frames = _first_encoder(network), resize(network, frames)
    return first.center_crop(frames) if first.do_crop else frames


def checkpoint_encoder(network: DiffusionPolicy) -> None:
    """Turn on gradient checkpointing for each block of the ResNets."""
    enable_checkpointing(
        module for module in get_encoder(network).modules() if isinstance(module, BasicBlock | Bottleneck)
    )


def copy_scheduler(network: DiffusionPolicy) -> Any:
    """Build the network's diffusers scheduler again, since its own is on the meta device."""
    original = network.diffusion.noise_scheduler
    return type(original).from_config(original.config)


def run_encoder(network: DiffusionPolicy, frames: Tensor, state: Tensor) -> Tensor:
    """Return the U-Net's conditioning `[B, F]` for normalised `frames` `[B, T, cameras, 3, H, W]` and `state`."""
    return network.diffusion._prepare_global_conditioning({OBS_IMAGES: frames, OBS_STATE: state})


def conditioning_size(network: DiffusionPolicy) -> int:
    film = network.diffusion.unet.mid_modules[0].cond_encoder[-1]
    return film.in_features - network.config.diffusion_step_embed_dim


def run_unet(network: DiffusionPolicy, conditioning: Tensor, x: Tensor, level: Tensor) -> Tensor:
    return network.diffusion.unet(x, level, global_cond=conditioning)


def _first_encoder(network: DiffusionPolicy) -> Any:
    return next(module for module in get_encoder(network).modules() if hasattr(module, "do_crop"))


@contextmanager
def _narrowed(name: str, widths: Sequence[int] | None) -> Iterator[None]:
    """Patch torchvision's ResNet `name` to have these `widths`. It has none narrower than 64 channels."""
    if widths is None:
        yield
        return

    def narrow_resnet(weights: None) -> nn.Module:
        stem = [nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0]), nn.ReLU()]
        stages = [BasicBlock(widths[0], widths[0])]
        for before, after in pairwise(widths):
            shortcut = nn.Sequential(nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after))
            stages.append(BasicBlock(before, after, 2, shortcut))
        classifier = [nn.Identity(), nn.Identity()]  # LeRobot cuts off the last two layers
        return nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), *stages, *classifier)

    with mock.patch.object(torchvision.models, name, narrow_resnet):
        yield


def noise_schedule(scheduler: Any, solver: str, steps: int) -> NoiseSchedule:
    """Convert a `DDPMScheduler` or `DDIMScheduler`. Both space their levels alike, and end at ᾱ = 1."""
    scheduler.set_timesteps(steps)
    alpha_bars, levels = tuple(scheduler.alphas_cumprod.tolist()), tuple(scheduler.timesteps.tolist())
    settings = scheduler.config
    return NoiseSchedule(
        alpha_bars,
        levels,
        destinations=(*(alpha_bars[level] for level in levels[1:]), 1.0),
        solver=solver,
        prediction=settings.prediction_type,
        clip=settings.clip_sample_range if settings.clip_sample else None,
    )
