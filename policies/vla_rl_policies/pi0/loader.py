"""From a checked checkpoint to a policy.

LeRobot's own loader builds 15 GiB of float32 first, and returns random weights if the file is unreadable.
"""

from pathlib import Path

import torch
from lerobot.policies.pi0.configuration_pi0 import PI0Config

from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.library import build_network
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.policy import Pi0Policy
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.precision import choose_dtype, freeze


def load_policy(plan: Plan, weights: WeightsFile, tokenizer: Path, device: torch.device) -> Pi0Policy:
    checkpoint, sizes = plan.checkpoint, Sizes.read(plan.checkpoint.folder)
    network = build_network(checkpoint, PI0Config, lambda config: internals.build_on_meta(config, sizes))
    processors = Processors(checkpoint, tokenizer)
    _, caveats = processors.fit_text(plan.spec, plan.state_size, internals.token_embedding(network).num_embeddings)

    backbone = internals.backbone(network)
    dtype = choose_dtype(plan.manifest.precision, backbone, device)
    freeze(backbone, dtype, device)
    internals.set_vision_autocast(network, dtype)
    weights.load_into(network, device)
    policy = Pi0Policy(network, processors, checkpoint, plan.manifest, plan.state_size, plan.caveats + caveats)
    return policy.to(device).eval()
