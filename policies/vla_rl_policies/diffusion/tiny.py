"""What `policy=diffusion_tiny` is, and the widths of its ResNet, for which LeRobot's config has no key."""

from pathlib import Path

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.storage import damaged, read_json, write_json
from vla_rl_policies.lerobot.checkpoint import Manifest

SIZES = "vla_rl_sizes.json"

_WIDTHS = [16, 32]  # two stages of one block: an 8 × 8 map for the spatial softmax
_IMAGE = (64, 64)
_CHUNK = 2
_DENOISING_STEPS = 5
_CAVEAT = "diffusion_tiny starts from small random weights. Its scores say nothing about a full-size Diffusion Policy."


def write_tiny_checkpoint(folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
    """All but the weights, which the loader draws."""
    from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig

    from vla_rl_policies.lerobot.library import write_processors

    config = DiffusionConfig(
        device="cpu",
        n_obs_steps=2,
        horizon=4,
        n_action_steps=_CHUNK,
        resize_shape=_IMAGE,
        pretrained_backbone_weights=None,
        use_group_norm=True,
        spatial_softmax_num_keypoints=16,
        down_dims=(32, 64),
        kernel_size=3,
        n_groups=4,
        diffusion_step_embed_dim=32,
        noise_scheduler_type="DDIM",
        prediction_type="sample",
        num_inference_steps=_DENOISING_STEPS,
    )
    write_processors(folder, config, conventions, conventions.state_size(spec), _IMAGE)
    config.save_pretrained(folder)
    write_widths(folder, _WIDTHS)
    Manifest(conventions, _CHUNK, _DENOISING_STEPS, "auto", (_CAVEAT,)).write(folder, "diffusion")


def write_widths(folder: Path, widths: list[int]) -> None:
    write_json(folder / SIZES, {"resnet_widths": widths})


def read_widths(folder: Path) -> list[int] | None:
    """None: torchvision's own ResNet."""
    if not (folder / SIZES).exists():
        return None
    widths = read_json(folder / SIZES, "resnet_widths")["resnet_widths"]
    if not (isinstance(widths, list) and widths and all(isinstance(width, int) and width >= 16 for width in widths)):
        raise damaged(folder / SIZES, "resnet_widths must list whole numbers from 16 up")
    return widths
