"""From a checked checkpoint to a policy.

LeRobot's own loader builds 15 GiB of float32 first, and returns random weights if the file is unreadable.
"""

from pathlib import Path
from typing import Any

import draccus
import torch
from lerobot.policies.pi0.configuration_pi0 import PI0Config

from vla_rl.contracts import EnvSpec, InputError
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.checkpoint import CONFIG, Checkpoint, Manifest
from vla_rl_policies.pi0.policy import Pi0Policy
from vla_rl_policies.pi0.processors import Processors
from vla_rl_policies.pi0.tokenizer import check_tokenizer, load_tokenizer
from vla_rl_policies.pi0.weights import WeightsFile
from vla_rl_policies.precision import choose_dtype, freeze


def load_policy(
    checkpoint: Checkpoint,
    manifest: Manifest,
    weights: WeightsFile,
    tokenizer_folder: Path,
    spec: EnvSpec,
    device: torch.device,
    caveats: tuple[str, ...],
) -> Pi0Policy:
    network = _build(checkpoint)
    tokenizer = load_tokenizer(tokenizer_folder)
    processors = Processors(checkpoint, tokenizer)
    vocabulary = internals.token_embedding(network).num_embeddings
    caveats += check_tokenizer(tokenizer, vocabulary, processors.text_length, spec)

    backbone = internals.backbone(network)
    dtype = choose_dtype(manifest.precision, backbone, device)
    freeze(backbone, dtype, device)
    internals.set_vision_autocast(network, dtype)
    weights.load_into(network, device)

    state_size = manifest.conventions.state_size(spec)
    return Pi0Policy(network, processors, checkpoint, manifest, state_size, caveats).to(device).eval()


def _build(checkpoint: Checkpoint) -> Any:
    values = {key: value for key, value in checkpoint.config.items() if key != "type"}
    try:
        config = draccus.decode(PI0Config, {**values, "device": "cpu", "use_amp": False})
        return internals.build_on_meta(config, checkpoint.sizes)
    except (draccus.utils.DraccusException, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InputError(
            f"The installed LeRobot cannot use {checkpoint.folder / CONFIG} ({cause}). "
            "Correct it, or save the checkpoint again with this LeRobot."
        ) from error
