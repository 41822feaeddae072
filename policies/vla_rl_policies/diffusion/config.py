"""The settings of `policy=diffusion` and `policy=diffusion_tiny`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch

from vla_rl.contracts import Conventions, EnvSpec, InputError, require
from vla_rl.policy import Policy
from vla_rl_policies.diffusion.checkpoint import (
    check_inputs,
    check_steps,
    read_widths,
    resize_settings,
    write_tiny_checkpoint,
)
from vla_rl_policies.lerobot.checkpoint import Family, LeRobotCheckpoint
from vla_rl_policies.lerobot.config import LeRobotConfig, LeRobotPlan
from vla_rl_policies.lerobot.weights import WeightsFile

DIFFUSION = Family(
    "diffusion",
    horizon_key="horizon",
    steps_keys=("num_inference_steps", "num_train_timesteps"),
    history_key="n_obs_steps",
    padded=False,
    masks_cameras=False,
    clips=True,
    resizable=r"\.unet\.(down_modules\.0\.0\.|final_conv\.1\.|.*\.cond_encoder\.)",
)


@dataclass
class DiffusionPolicyConfig(LeRobotConfig):
    """A Diffusion Policy checkpoint in LeRobot's layout."""

    family: ClassVar[Family] = DIFFUSION

    solver: Literal["ddpm", "ddim"] | None = None  # null: the checkpoint's

    def __post_init__(self) -> None:
        require(self.train in ("expert", "full"), "policy.train", self.train, "expert or full for a Diffusion Policy")
        super().__post_init__()
        require(self.precision != "bfloat16", "policy.precision", self.precision, "auto or float32 for a ResNet")

    def export_caveats(self, spec: EnvSpec) -> tuple[str, ...]:
        checkpoint = LeRobotCheckpoint.find(str(self.path), self.family)
        assert checkpoint.manifest is not None
        if len({spec.cameras[role] for role in checkpoint.manifest.conventions.cameras}) == 1:
            return ()
        return (f"LeRobot needs frames of one size. Resize each to {checkpoint.config['resize_shape']} first.",)

    def _build(self, plan: LeRobotPlan, device: torch.device) -> Policy:
        checkpoint = plan.checkpoint
        check_steps(plan)
        # torchvision would download ImageNet's weights, for the checkpoint's own to overwrite.
        config = checkpoint.config | {"pretrained_backbone_weights": None, "compile_model": False}
        if self.solver is not None:
            config["noise_scheduler_type"] = self.solver.upper()
        if plan.new_robot:
            config |= resize_settings(plan)
        plan = replace(plan, checkpoint=replace(checkpoint, config=config))
        with self._suggest_new_robot(plan.in_sft):
            plan = replace(plan, caveats=plan.caveats + check_inputs(plan))
        widths, weights = read_widths(checkpoint.folder), None
        if checkpoint.source is not None:
            weights = WeightsFile.from_plan(plan)

        from vla_rl_policies.diffusion.policy import load_policy

        return load_policy(plan, weights, widths, self.train == "full", device)


@dataclass
class DiffusionTinyConfig(DiffusionPolicyConfig):
    """Diffusion Policy's code on small random weights, which `sft` can train on a CPU."""

    tiny: ClassVar[bool] = True

    def _find(self, source: str, spec: EnvSpec) -> LeRobotCheckpoint:
        checkpoint = super()._find(source, spec)
        if read_widths(checkpoint.folder) is None:
            raise InputError(f"{source} holds a full-size Diffusion Policy, not diffusion_tiny. Use policy=diffusion.")
        return checkpoint

    def _write_random_checkpoint(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        write_tiny_checkpoint(folder, conventions, spec)
