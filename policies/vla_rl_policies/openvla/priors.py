"""Random weights with the structure that pre-training would give, and that a few thousand frames do not.

They know nothing of any task: not what a word means, nor what action a picture calls for.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl_policies.openvla.network import Network


@torch.no_grad()
def initialise(network: Network, telling: Sequence[int]) -> None:
    """`telling` are the ids of the words in which instructions differ."""
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear):
            gain = 1.4 if name.startswith("projector") else 1.0 if name.endswith(("q_proj", "k_proj")) else 0.5
            module.weight.normal_(std=gain * module.in_features**-0.5)
            if module.bias is not None:
                module.bias.zero_()
    for tower in network.towers:
        _smooth_sight(tower)
    network.language_model.model.embed_tokens.weight.normal_()
    _order_actions(network)
    _heed_words(network.language_model.model, telling)


def _smooth_sight(tower: Any) -> None:
    """A patch's features are its colours and their slopes, and neighbouring patches have similar positions."""
    filters = tower.patch_embed.proj.weight
    shapes = _ripples(filters.shape[-1], orders=2)
    filters.copy_((torch.randn(len(filters), 3, len(shapes)) @ shapes).view_as(filters) * 8 / filters[0].numel())
    tower.patch_embed.proj.bias.zero_()
    places = _ripples(tower.patch_embed.grid_size[0], orders=3)[1:]
    tower.pos_embed.copy_(places.T @ torch.randn(len(places), len(filters)) * 0.5 / len(places) ** 0.5)


def _ripples(side: int, orders: int) -> Tensor:
    """The slowest cosines on a square, `[n, side × side]`. The first is constant."""
    lines = (torch.arange(orders)[:, None] * (torch.arange(side) + 0.5) * math.pi / side).cos()
    return torch.stack([lines[i].outer(lines[j]).flatten() for i in range(orders) for j in range(orders - i)])


def _order_actions(network: Network) -> None:
    """Neighbouring bins have similar embeddings and logits, so what is learnt of one holds for the next."""
    ids, language = network.architecture.action_ids, network.language_model
    phases = torch.linspace(-1, 1, len(ids))[:, None] * torch.arange(1, 5) * math.pi / 2
    waves = torch.cat([phases.cos(), phases.sin()], dim=1)
    rows = waves @ torch.randn(waves.shape[1], network.width) * 0.075
    language.model.embed_tokens.weight[ids.start : ids.stop] = language.lm_head.weight[ids.start : ids.stop] = rows


def _heed_words(llama: Any, telling: Sequence[int]) -> None:
    """One head of the first layer copies the telling words to every later token, which can then seek what they name.

    Coordinate 0 of an embedding asks, and coordinate 1 answers. They meet where the rotary encoding turns slowest.
    """
    embeddings, attention = llama.embed_tokens.weight, llama.layers[0].self_attn
    embeddings[:, 0], embeddings[:, 1] = 2.0, 0.0
    embeddings[list(telling), 1] = 4.0
    size = attention.head_dim
    for coordinate, projection in enumerate((attention.q_proj, attention.k_proj)):
        projection.weight[: size - 1] *= 0.3
        projection.weight[size - 1, coordinate] = 3.0
    nn.init.orthogonal_(attention.v_proj.weight)
    attention.o_proj.weight[:, :size] = 1.5 * attention.v_proj.weight[:size].T
