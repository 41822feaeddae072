"""Everything that depends on the insides of LeRobot 0.7.1's Diffusion Policy: private names and one scoped patch."""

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

from vla_rl_policies.lerobot.recompute import recompute


def build_on_meta(config: Any, widths: Sequence[int] | None) -> DiffusionPolicy:
    """LeRobot's policy, whose weights have no storage yet. `widths` are the stages of a narrow ResNet."""
    plain = copy.deepcopy(config)
    plain.pretrained_backbone_weights = None  # torchvision would download what the checkpoint then overwrites
    plain.compile_model = plain.gradient_checkpointing = False
    with torch.device("meta"), _narrowed(plain.vision_backbone, widths):
        return DiffusionPolicy(plain).eval()


def encoder(network: DiffusionPolicy) -> nn.Module:
    """The ResNet and spatial softmax of every camera."""
    return network.diffusion.rgb_encoder


def resize(network: DiffusionPolicy, frames: Tensor) -> Tensor:
    """`[B, 3, H, W]` at the checkpoint's `resize_shape`, if it has one. Every camera's encoder does the same."""
    first = _first_encoder(network)
    return frames if first.resize is None else first.resize(frames)


def resize_and_crop(network: DiffusionPolicy, frames: Tensor) -> Tensor:
    """`[B, 3, H, W]` as they reach the ResNet."""
    first, frames = _first_encoder(network), resize(network, frames)
    return first.center_crop(frames) if first.do_crop else frames


def recompute_blocks(network: DiffusionPolicy) -> None:
    recompute(module for module in encoder(network).modules() if isinstance(module, BasicBlock | Bottleneck))


def scheduler(network: DiffusionPolicy) -> Any:
    """diffusers' scheduler with the network's settings. The network's own was built on the meta device."""
    stock = network.diffusion.noise_scheduler
    return type(stock).from_config(stock.config)


def run_encoder(network: DiffusionPolicy, frames: Tensor, state: Tensor) -> Tensor:
    """The U-Net's conditioning `[B, F]` from normalised `frames` `[B, T, cameras, 3, H, W]` and `state` `[B, T, S]`."""
    return network.diffusion._prepare_global_conditioning({OBS_IMAGES: frames, OBS_STATE: state})


def conditioning_size(network: DiffusionPolicy) -> int:
    film = network.diffusion.unet.mid_modules[0].cond_encoder[-1]
    return film.in_features - network.config.diffusion_step_embed_dim


def run_unet(network: DiffusionPolicy, conditioning: Tensor, x: Tensor, level: Tensor) -> Tensor:
    return network.diffusion.unet(x, level, global_cond=conditioning)


def _first_encoder(network: DiffusionPolicy) -> Any:
    return next(module for module in encoder(network).modules() if hasattr(module, "do_crop"))


@contextmanager
def _narrowed(name: str, widths: Sequence[int] | None) -> Iterator[None]:
    """LeRobot asks torchvision for a ResNet by name, and torchvision has none that is narrower than 64."""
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
