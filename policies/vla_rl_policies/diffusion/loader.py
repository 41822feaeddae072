"""From a checked checkpoint to a policy."""

import torch
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig

from vla_rl_policies.diffusion import internals
from vla_rl_policies.diffusion.policy import UNetPolicy
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.library import build_network
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.seeded import fill_seeded
from vla_rl_policies.lerobot.weights import WeightsFile


def load_policy(
    plan: Plan, weights: WeightsFile | None, widths: list[int] | None, trains_encoder: bool, device: torch.device
) -> UNetPolicy:
    """Without `weights`, random ones."""
    network = build_network(plan.checkpoint, DiffusionConfig, lambda config: internals.build_on_meta(config, widths))
    internals.encoder(network).requires_grad_(trains_encoder)
    if weights is None:
        fill_seeded(network, device)
    else:
        weights.load_into(network, device)
    if widths is None:  # a narrow ResNet's activations are not worth a second pass
        internals.recompute_blocks(network)
    return UNetPolicy(network, Processors(plan.checkpoint), plan, widths, trains_encoder).to(device).eval()
