"""What a Diffusion Policy asks of an environment and of the settings, beyond what LeRobot's families share."""

import math
from typing import Any

from vla_rl.contracts import InputError, require
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.pipeline import STATE

_DEFAULT_LEVELS = 100  # LeRobot's


def check_steps(plan: Plan) -> None:
    steps, levels = plan.manifest.denoising_steps, plan.checkpoint.config.get("num_train_timesteps", _DEFAULT_LEVELS)
    if isinstance(levels, int):  # LeRobot refuses anything else
        require(steps <= levels, "policy.denoising_steps", steps, f"at most the {levels} levels it was trained on")


def resizing(plan: Plan) -> dict[str, Any]:
    """The config entries under which a new robot's frames reach the encoder at the size that it was trained on."""
    if not _odd_cameras(plan):
        return {}
    whole = _trained_size(plan)
    height, width = plan.checkpoint.config.get("crop_shape") or whole
    if height == whole[0]:
        return {"resize_shape": [height, width], "crop_ratio": 1.0}
    ratio = (height + 0.5) / whole[0]  # LeRobot rounds the crop down
    return {"resize_shape": [whole[0], math.ceil(width / ratio)], "crop_ratio": ratio}


def check_inputs(plan: Plan) -> tuple[str, ...]:
    """Refuse inputs that the environment cannot give as they were in training, and return caveats."""
    checkpoint, spec = plan.checkpoint, plan.spec
    features = checkpoint.config["input_features"]
    if others := [key for key in features if key != STATE and key not in checkpoint.cameras]:
        raise InputError(
            f"{checkpoint.name} also reads {', '.join(others)}, and vla-rl gives a policy only cameras and {STATE}. "
            "Choose a policy.path= that was trained on those."
        )
    # Without resizing, LeRobot would crop another part of the view, or fail in the spatial softmax.
    for role, size in _odd_cameras(plan).items():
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


def _trained_size(plan: Plan) -> list[int]:
    return plan.checkpoint.config["input_features"][plan.checkpoint.cameras[0]]["shape"][1:]


def _odd_cameras(plan: Plan) -> dict[str, list[int]]:
    """The sizes, by role, that the checkpoint cannot take."""
    if plan.checkpoint.config.get("resize_shape"):
        return {}
    sizes = {role: list(plan.spec.cameras[role]) for role in plan.manifest.conventions.cameras}
    return {role: size for role, size in sizes.items() if size != _trained_size(plan)}
