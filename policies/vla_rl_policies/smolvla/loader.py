"""From a checked checkpoint to a policy.

LeRobot's own loader downloads or initialises the whole VLM first, and builds the expert in bfloat16.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.library import build_network
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.seeded import fill_seeded
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.lora import attach_lora
from vla_rl_policies.precision import choose_dtype, freeze, suit_to_few_rows
from vla_rl_policies.smolvla import internals
from vla_rl_policies.smolvla.policy import SmolVLAPolicy
from vla_rl_policies.smolvla.vlm import VLM


@dataclass(frozen=True)
class Sources:
    """Weights that neither file gives are random."""

    vlm: VLM
    tokenizer: Path
    weights: WeightsFile | None
    vlm_weights: WeightsFile | None


def load_policy(plan: Plan, sources: Sources, train: str, lora_rank: int | None, device: torch.device) -> SmolVLAPolicy:
    checkpoint = plan.checkpoint
    processors = Processors(checkpoint, sources.tokenizer)
    network = build_network(
        checkpoint,
        SmolVLAConfig,
        lambda config: internals.build_on_meta(config, sources.vlm.folder, processors.tokenizer),
    )
    vocabulary = internals.language(network).embed_tokens.num_embeddings
    text_length, caveats = processors.fit_text(plan.spec, plan.state_size, vocabulary)

    backbone = internals.backbone(network)
    freeze(backbone, choose_dtype(plan.manifest.precision, backbone, device), device)
    suit_to_few_rows(network.model.vlm_with_expert.lm_expert, device)
    if train == "full":
        internals.train_backbone(network)
    if sources.vlm_weights is not None:
        sources.vlm_weights.load_into(backbone, device)
    if sources.weights is None:
        fill_seeded(network, device)
    else:
        sources.weights.load_into(network, device)
    attach_lora(network, internals.lora_targets(network), checkpoint.folder, train == "lora", lora_rank)

    plan = replace(plan, caveats=plan.caveats + caveats)
    return SmolVLAPolicy(network, processors, plan, sources.vlm, text_length, train).to(device).eval()
