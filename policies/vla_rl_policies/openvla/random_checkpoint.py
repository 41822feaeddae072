"""A small checkpoint in the published layout, with the same weights in every process."""

import json
import math
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from vla_rl.contracts import EnvSpec
from vla_rl.storage import write_text
from vla_rl_policies.openvla.architecture import CONFIG, PROCESSOR, TOWER_SIZES, TOWERS, Architecture
from vla_rl_policies.openvla.checkpoint import ACTION_HEAD, PROPRIO, STATISTICS
from vla_rl_policies.openvla.manifest import L1, Manifest
from vla_rl_policies.openvla.network import Network, perceptron
from vla_rl_policies.openvla.parts import l1_head, write_part
from vla_rl_policies.openvla.priors import initialise
from vla_rl_policies.openvla.prompts import ANSWER, QUESTION, SPACE, START, STOP, TOKENIZER
from vla_rl_policies.openvla.weights import write_shards

_IMAGE = 32
_TOWER = {"patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
_LLAMA = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
_BINS, _PADDING = 256, 64
_ACTION_BOUND = 0.5  # of half the range
_MEAN, _STD = (0.71, 0.57, 0.43), (0.25,) * 3  # the mean is a wooden table's colour, so that props stand out


def write_random_checkpoint(folder: Path, manifest: Manifest, spec: EnvSpec, with_statistics: bool) -> None:
    conventions = manifest.conventions
    states, actions = conventions.state_size(spec), conventions.action.size
    words, telling = _write_tokenizer(folder / TOKENIZER, spec)
    config = {
        "model_type": "openvla",
        "timm_model_ids": TOWERS,
        "image_sizes": [_IMAGE] * 2,
        TOWER_SIZES: _TOWER,
        "text_config": {"model_type": "llama", "vocab_size": words + _BINS + _PADDING, **_LLAMA},
        "n_action_bins": _BINS,
        "pad_to_multiple_of": _PADDING,
    }
    files: dict[str, Any] = {CONFIG: config, PROCESSOR: {"means": [_MEAN] * 2, "stds": [_STD] * 2}}
    if with_statistics:
        middle, half = conventions.action.scale
        action = {"q01": (middle - _ACTION_BOUND * half).tolist(), "q99": (middle + _ACTION_BOUND * half).tolist()}
        action["mask"] = [index not in conventions.action.grippers for index in range(actions)]
        proprio = {"q01": [-math.pi] * states, "q99": [math.pi] * states}
        files[STATISTICS] = {spec.suite: {"action": action, "proprio": proprio}}
    for name, values in files.items():
        write_text(folder / name, json.dumps(values, indent=2) + "\n")
    manifest.write(folder)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Network(Architecture.read(folder))
        initialise(network, telling)
        if manifest.kind == L1:
            write_part(l1_head(network.width, actions), folder, ACTION_HEAD, for_oft=False)
        if states:
            write_part(perceptron(states, network.width, network.width), folder, PROPRIO, for_oft=False)
    weights = network.state_dict()
    write_shards(folder, weights, weights.items())


def _write_tokenizer(path: Path, spec: EnvSpec) -> tuple[int, list[int]]:
    """One token for each half of the fixed prompt and each word of the tasks, and letters to spell any other.

    Returns the number of tokens, and the words that not all tasks have.
    """
    split = pre_tokenizers.Whitespace()
    tasks = [{word for word, _ in split.pre_tokenize_str(task.instruction.lower())} for task in spec.tasks]
    words, letters = sorted(set().union(*tasks)), string.ascii_lowercase + string.digits + string.punctuation
    tokens = dict.fromkeys(["<unk>", START, STOP, SPACE, *letters, *(f"##{letter}" for letter in letters), *words])
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="<unk>"))
    tokenizer.pre_tokenizer = split
    tokenizer.add_tokens([QUESTION, ANSWER])
    tokenizer.save(str(path))
    return tokenizer.get_vocab_size(), [ids[word] for word in words if not all(word in task for task in tasks)]
