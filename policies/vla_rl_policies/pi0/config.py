"""The settings of `policy=pi0` and `policy=pi0_tiny`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.policy import FlowPolicy
from vla_rl.policy.conventions import LIBERO
from vla_rl_policies.lerobot.checkpoint import Checkpoint
from vla_rl_policies.lerobot.config import LeRobotConfig, Plan
from vla_rl_policies.lerobot.family import Family
from vla_rl_policies.lerobot.tokenizer import find_tokenizer
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.pi0.tiny import write_tiny_checkpoint
from vla_rl_policies.pi0.weights import open_weights

PI0 = Family(
    "pi0",
    prompt_steps=("pi0_new_line_processor",),
    tokenizer_advice=(
        "The usual tokenizer, google/paligemma-3b-pt-224, is gated: accept its licence on the "
        "Hub and run `hf auth login`, or give policy.tokenizer= a folder that holds a copy."
    ),
    published={"libero": ("lerobot/pi0_libero_finetuned", LIBERO)},
)


@dataclass
class Pi0Config(LeRobotConfig):
    """A π0 checkpoint in LeRobot's layout."""

    family: ClassVar[Family] = PI0

    tokenizer: str | None = None  # a folder or a Hub name; null: the checkpoint's

    def _build(self, plan: Plan, device: torch.device) -> FlowPolicy:
        tokenizer = find_tokenizer(self.tokenizer, plan.checkpoint)
        weights = open_weights(plan.checkpoint.find_weights())

        from vla_rl_policies.pi0.loader import load_policy

        return load_policy(plan, weights, tokenizer, device)


@dataclass
class Pi0TinyConfig(Pi0Config):
    """π0's code on small random weights, to try a setup without a download or a GPU."""

    tiny: ClassVar[bool] = True

    def _find(self, source: str, spec: EnvSpec) -> Checkpoint:
        checkpoint = super()._find(source, spec)
        if Sizes.read(checkpoint.folder) is None:
            raise InputError(f"{source} holds a full-size pi0, not pi0_tiny. Use policy=pi0.")
        return checkpoint

    def _write_tiny(self, folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
        write_tiny_checkpoint(folder, conventions, spec)
