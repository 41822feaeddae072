"""The checkpoints of the `_tiny` choices: the published layout, with the same random weights in every process.

The weights have some structure that pre-training would give, and that a few thousand frames do not. They know nothing
of any task: neither what a word means, nor what action an image calls for.
"""

import json
import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

from vla_rl.contracts import EnvSpec
from vla_rl.storage import write_text
from vla_rl_policies.openvla.checkpoint import (
    ACTION_HEAD,
    CONFIG,
    L1,
    PROCESSOR,
    PROPRIO,
    STATISTICS,
    TOWER_SIZES,
    TOWERS,
    OpenVLAArchitecture,
    OpenVLAManifest,
    write_shards,
)
from vla_rl_policies.openvla.network import OpenVLANetwork, l1_head, mlp, write_part
from vla_rl_policies.openvla.plan import ANSWER, QUESTION, SPACE, START, STOP, TOKENIZER

_IMAGE = 32
_TOWER = {"patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
_LLAMA = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
_BINS, _PADDING = 256, 64
_ACTION_BOUND = 0.5  # of half the range
_MEAN, _STD = (0.71, 0.57, 0.43), (0.25,) * 3  # the mean is a wooden table's colour, so that props stand out


def write_random_checkpoint(folder: Path, manifest: OpenVLAManifest, spec: EnvSpec, with_statistics: bool) -> None:
    conventions = manifest.conventions
    states, actions = conventions.state_size(spec), conventions.action.size
    words, distinctive = _write_tokenizer(folder / TOKENIZER, spec)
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
        network = OpenVLANetwork(OpenVLAArchitecture.read(folder))
        _initialise(network, distinctive)
        if manifest.kind == L1:
            write_part(l1_head(network.width, actions), folder, ACTION_HEAD, for_oft=False)
        if states:
            write_part(mlp(states, network.width, network.width), folder, PROPRIO, for_oft=False)
    weights = network.state_dict()
    write_shards(folder, weights, weights.items())


def _write_tokenizer(path: Path, spec: EnvSpec) -> tuple[int, list[int]]:
    """Write a tokenizer with a token for each half of the fixed prompt, each word of the tasks, and each letter.

    Returns the number of tokens, and the ids of the words that not all tasks have.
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


@torch.no_grad()
def _initialise(network: OpenVLANetwork, distinctive: Sequence[int]) -> None:
    """Draw the weights. `distinctive` are the ids of the words in which the instructions differ."""
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear):
            gain = 1.4 if name.startswith("projector") else 1.0 if name.endswith(("q_proj", "k_proj")) else 0.5
            module.weight.normal_(std=gain * module.in_features**-0.5)
            if module.bias is not None:
                module.bias.zero_()
    for tower in network.towers:
        _init_vision_tower(tower)
    network.language_model.model.embed_tokens.weight.normal_()
    _init_action_tokens(network)
    _init_word_attention(network.language_model.model, distinctive)


def _init_vision_tower(tower: Any) -> None:
    """Make a patch's features its colours and their slopes, and give neighbouring patches similar positions."""
    filters = tower.patch_embed.proj.weight
    shapes = _cosine_basis(filters.shape[-1], orders=2)
    filters.copy_((torch.randn(len(filters), 3, len(shapes)) @ shapes).view_as(filters) * 8 / filters[0].numel())
    tower.patch_embed.proj.bias.zero_()
    places = _cosine_basis(tower.patch_embed.grid_size[0], orders=3)[1:]
    tower.pos_embed.copy_(places.T @ torch.randn(len(places), len(filters)) * 0.5 / len(places) ** 0.5)


def _cosine_basis(side: int, orders: int) -> Tensor:
    """The cosines of lowest frequency on a square, `[n, side × side]`. The first is constant."""
    lines = (torch.arange(orders)[:, None] * (torch.arange(side) + 0.5) * math.pi / side).cos()
    return torch.stack([lines[i].outer(lines[j]).flatten() for i in range(orders) for j in range(orders - i)])


def _init_action_tokens(network: OpenVLANetwork) -> None:
    """Give neighbouring bins similar embeddings and logits, so that what is learnt of one holds for the next."""
    ids, language = network.architecture.action_ids, network.language_model
    phases = torch.linspace(-1, 1, len(ids))[:, None] * torch.arange(1, 5) * math.pi / 2
    waves = torch.cat([phases.cos(), phases.sin()], dim=1)
    rows = waves @ torch.randn(waves.shape[1], network.width) * 0.075
    language.model.embed_tokens.weight[ids.start : ids.stop] = language.lm_head.weight[ids.start : ids.stop] = rows


def _init_word_attention(llama: Any, distinctive: Sequence[int]) -> None:
    """Make one head of the first layer copy the `distinctive` words to every later token.

    Coordinate 0 of an embedding feeds its query, and coordinate 1 its key, in the dimension that rotates slowest.
    """
    embeddings, attention = llama.embed_tokens.weight, llama.layers[0].self_attn
    embeddings[:, 0], embeddings[:, 1] = 2.0, 0.0
    embeddings[list(distinctive), 1] = 4.0
    size = attention.head_dim
    for coordinate, projection in enumerate((attention.q_proj, attention.k_proj)):
        projection.weight[: size - 1] *= 0.3
        projection.weight[size - 1, coordinate] = 3.0
    nn.init.orthogonal_(attention.v_proj.weight)
    attention.o_proj.weight[:, :size] = 1.5 * attention.v_proj.weight[:size].T
