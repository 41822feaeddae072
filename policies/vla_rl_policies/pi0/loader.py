"""From a checked checkpoint to a policy.

LeRobot's own loader builds 15 GiB of float32 first, and returns random weights if the file is unreadable.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.library import build_network
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.lora import attach_lora
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.gemma import cast_inputs
from vla_rl_policies.pi0.policy import PiPolicy
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.precision import choose_dtype, freeze, suit_to_few_rows


def load_policy(
    plan: Plan, weights: WeightsFile | None, tokenizer: Path, device: torch.device, train: str, rank: int | None
) -> PiPolicy:
    """Without `weights` it stays on the meta device, with the modules that it would have on `device`."""
    checkpoint, sizes = plan.checkpoint, Sizes.read(plan.checkpoint.folder)
    config_class = internals.CONFIGS[checkpoint.family.kind]
    network = build_network(checkpoint, config_class, lambda config: internals.build_on_meta(config, sizes))
    processors = Processors(checkpoint, tokenizer)

    backbone = internals.backbone(network)
    dtype = choose_dtype(plan.manifest.precision, backbone, device)
    arithmetic = dtype if device.type == "cuda" else torch.float32
    if train != "full":
        freeze(backbone, dtype, device)
    suit_to_few_rows(network.model.paligemma_with_expert.gemma_expert, device)
    if arithmetic != torch.float32:
        cast_inputs(backbone, arithmetic)
    for module in internals.beyond_the_cache(network):
        module.requires_grad_(False)
    if weights is not None:
        weights.load_into(network, device)
    attach_lora(network, _lora_targets(network), checkpoint.folder, train == "lora", rank)
    return PiPolicy(network, processors, plan, sizes, arithmetic).to("meta" if weights is None else device).eval()


def _lora_targets(network: Any) -> str:
    """Every matrix of the backbone on which an action depends."""
    idle = {module for part in internals.beyond_the_cache(network) for module in part.modules()}
    chosen = {module for module in internals.backbone(network).modules() if isinstance(module, nn.Linear)} - idle
    return "|".join(re.escape(name) for name, module in network.named_modules() if module in chosen)
