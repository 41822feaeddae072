"""What is specific to Diffusion Policy checkpoints: their further checks, and the files of `diffusion_tiny`."""

import math
from pathlib import Path
from typing import Any

from vla_rl.contracts import Conventions, EnvSpec, InputError, require
from vla_rl.storage import damaged, read_json, write_json
from vla_rl_policies.lerobot.checkpoint import STATE, LeRobotManifest
from vla_rl_policies.lerobot.config import LeRobotPlan

_DEFAULT_LEVELS = 100  # LeRobot's

SIZES = "vla_rl_sizes.json"

_WIDTHS = [16, 32]  # two stages of one block: an 8 × 8 map for the spatial softmax
_IMAGE = (64, 64)
_CHUNK = 2
_DENOISING_STEPS = 5
_CAVEAT = "diffusion_tiny starts from small random weights. Its scores say nothing about a full-size Diffusion Policy."


def check_steps(plan: LeRobotPlan) -> None:
    """Refuse more denoising steps than the checkpoint has noise levels."""
    steps, levels = plan.manifest.denoising_steps, plan.checkpoint.config.get("num_train_timesteps", _DEFAULT_LEVELS)
    if isinstance(levels, int):  # LeRobot refuses anything else
        require(steps <= levels, "policy.denoising_steps", steps, f"at most the {levels} levels it was trained on")


def check_inputs(plan: LeRobotPlan) -> tuple[str, ...]:
    """Refuse inputs that the environment cannot give as they were in training, and return caveats."""
    checkpoint, spec = plan.checkpoint, plan.spec
    features = checkpoint.config["input_features"]
    if others := [key for key in features if key != STATE and key not in checkpoint.cameras]:
        raise InputError(
            f"{checkpoint.name} also reads {', '.join(others)}, and vla-rl gives a policy only cameras and {STATE}. "
            "Choose a policy.path= that was trained on those."
        )
    # Without resizing, LeRobot would crop another part of the view, or fail in the spatial softmax.
    for role, size in _wrong_size_cameras(plan).items():
        advice = "" if plan.in_sft else f" Set {spec.group}.image_size= to match."
        if spec.simulator == "gymnasium":
            advice = " Have the environment draw that size."
        raise InputError(
            f"The camera '{role}' gives {size} pixels, and {checkpoint.name} needs {_trained_size(plan)} from every "
            f"camera.{advice}"
        )
    if len({task.instruction for task in spec.tasks}) == 1:
        return ()
    return (
        f"Diffusion Policy reads no instruction, so only the pictures tell it which of the {len(spec.tasks)} tasks "
        "is meant. Choose one with sim.tasks= if they look alike.",
    )


def resize_settings(plan: LeRobotPlan) -> dict[str, Any]:
    """The config entries under which a new robot's frames reach the encoder at the size that it was trained on."""
    if not _wrong_size_cameras(plan):
        return {}
    whole = _trained_size(plan)
    height, width = plan.checkpoint.config.get("crop_shape") or whole
    if height == whole[0]:
        return {"resize_shape": [height, width], "crop_ratio": 1.0}
    ratio = (height + 0.5) / whole[0]  # LeRobot rounds the crop down
    return {"resize_shape": [whole[0], math.ceil(width / ratio)], "crop_ratio": ratio}


def write_tiny_checkpoint(folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
    """Write all but the weights, which the loader draws."""
    from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig

    from vla_rl_policies.lerobot.network import write_processors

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
    LeRobotManifest(conventions, _CHUNK, _DENOISING_STEPS, "auto", (_CAVEAT,)).write(folder, "diffusion")


def write_widths(folder: Path, widths: list[int]) -> None:
    write_json(folder / SIZES, {"resnet_widths": widths})


def read_widths(folder: Path) -> list[int] | None:
    """The stage widths of a narrow ResNet, for which LeRobot's config has no key. None for torchvision's own."""
    if not (folder / SIZES).exists():
        return None
    widths = read_json(folder / SIZES, "resnet_widths")["resnet_widths"]
    if not (isinstance(widths, list) and widths and all(isinstance(width, int) and width >= 16 for width in widths)):
        raise damaged(folder / SIZES, "resnet_widths must list whole numbers from 16 up")
    return widths


def _trained_size(plan: LeRobotPlan) -> list[int]:
    return plan.checkpoint.config["input_features"][plan.checkpoint.cameras[0]]["shape"][1:]


def _wrong_size_cameras(plan: LeRobotPlan) -> dict[str, list[int]]:
    """The frame sizes that the checkpoint cannot take, by camera role."""
    if plan.checkpoint.config.get("resize_shape"):
        return {}
    sizes = {role: list(plan.spec.cameras[role]) for role in plan.manifest.conventions.cameras}
    return {role: size for role, size in sizes.items() if size != _trained_size(plan)}
