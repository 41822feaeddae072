"""A small checkpoint in the published layout, with the same weights in every process."""

import json
import math
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

from vla_rl.contracts import EnvSpec
from vla_rl.storage import write_text
from vla_rl_policies.openvla.architecture import CONFIG, PROCESSOR, TOWER_SIZES, TOWERS, Architecture
from vla_rl_policies.openvla.checkpoint import ACTION_HEAD, PROPRIO, STATISTICS
from vla_rl_policies.openvla.manifest import L1, Manifest
from vla_rl_policies.openvla.network import Network, perceptron
from vla_rl_policies.openvla.parts import l1_head, write_part
from vla_rl_policies.openvla.prompts import ANSWER, QUESTION, SPACE, START, STOP, TOKENIZER
from vla_rl_policies.openvla.weights import write_shards

_IMAGE = 32
_TOWER = {"patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_BINS, _PADDING = 256, 64
_ACTION_BOUND = 0.5


def write_random_checkpoint(folder: Path, manifest: Manifest, spec: EnvSpec, with_statistics: bool) -> None:
    conventions = manifest.conventions
    states, actions = conventions.state_size(spec), conventions.action.size
    words = _write_tokenizer(folder / TOKENIZER, spec)
    config = {
        "model_type": "openvla",
        "timm_model_ids": TOWERS,
        "image_sizes": [_IMAGE] * 2,
        TOWER_SIZES: _TOWER,
        "text_config": {"model_type": "llama", "vocab_size": words + _BINS + _PADDING, **_LLAMA},
        "n_action_bins": _BINS,
        "pad_to_multiple_of": _PADDING,
    }
    files: dict[str, Any] = {CONFIG: config, PROCESSOR: {"means": [[0.5] * 3] * 2, "stds": [[0.25] * 3] * 2}}
    if with_statistics:
        action = {**_bounds(_ACTION_BOUND, actions), "mask": [True] * (actions - 1) + [False]}
        files[STATISTICS] = {spec.suite: {"action": action, "proprio": _bounds(math.pi, states)}}
    for name, values in files.items():
        write_text(folder / name, json.dumps(values, indent=2) + "\n")
    manifest.write(folder)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Network(Architecture.read(folder))
        _initialise(network)
        if manifest.kind == L1:
            write_part(l1_head(network.width, actions), folder, ACTION_HEAD, for_oft=False)
        if states:
            write_part(perceptron(states, network.width, network.width), folder, PROPRIO, for_oft=False)
    weights = network.state_dict()
    write_shards(folder, weights, weights.items())


def _bounds(bound: float, size: int) -> dict[str, list[float]]:
    return {"q01": [-bound] * size, "q99": [bound] * size}


def _write_tokenizer(path: Path, spec: EnvSpec) -> int:
    """One token for each half of the fixed prompt and each word of the tasks, and letters to spell any other."""
    split = pre_tokenizers.Whitespace()
    words = sorted({word for task in spec.tasks for word, _ in split.pre_tokenize_str(task.instruction.lower())})
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = dict.fromkeys(["<unk>", START, STOP, SPACE, *letters, *(f"##{letter}" for letter in letters), *words])
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = split
    tokenizer.add_tokens([QUESTION, ANSWER])
    tokenizer.save(str(path))
    return tokenizer.get_vocab_size()


@torch.no_grad()
def _initialise(network: Network) -> None:
    for module in network.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(std=0.5 * module.in_features**-0.5)
    ids, llama = network.architecture.action_ids, network.language_model
    llama.model.embed_tokens.weight.normal_(std=0.3)
    waves = _waves(network.width)
    llama.model.embed_tokens.weight[ids.start : ids.stop] = 0.3 * waves
    llama.lm_head.weight[ids.start : ids.stop] = waves


def _waves(width: int) -> Tensor:
    phase = torch.linspace(-1, 1, _BINS)[:, None] * torch.arange(1, 5) * math.pi / 2
    return torch.cat([phase.cos(), phase.sin()], dim=1) @ torch.randn(8, width) / 4
