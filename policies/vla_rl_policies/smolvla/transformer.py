"""SmolVLA's two transformers, run on LeRobot's modules: the language model, and the expert over the actions.

LeRobot's own loop can neither continue a prefix nor recompute activations, and in every denoising step it copies,
expands and projects the keys and values again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl_policies.attention import Rotation, Visibility, attend, attend_to_prefix, repeat_rows
from vla_rl_policies.lerobot.recompute import recomputed
from vla_rl_policies.smolvla.internals import language

Cache = tuple[Tensor, Tensor]
"""Keys and values."""

_WAVELENGTH = 10_000  # LeRobot's, whatever the VLM's config says


def run_language(network: Any, hidden: Tensor, mask: Tensor, past: Cache | None = None) -> tuple[Tensor, list[Cache]]:
    """Outputs `[B, S, width]` of S tokens that see each other, and each layer's cache `[B, heads, T, head size]`.

    They also see `past` `[B, layers, heads, T - S, head size]`, with which `mask` `[B, T]` and the caches begin.
    """
    layers, caches = language(network).layers, []
    rotation = _rotation((mask.cumsum(1) - 1)[:, -hidden.shape[1] :], layers[0].self_attn.head_dim)
    for index, layer in enumerate(layers):
        before = None if past is None else (past[0][:, index], past[1][:, index])
        hidden, keys, values = recomputed(_language_layer, layer, hidden, rotation, mask, before)
        caches.append((keys, values))
    return language(network).norm(hidden), caches


def expert_cache(network: Any, caches: Sequence[Cache]) -> Cache:
    """What the expert's layers attend to: float32 `[B, layers, heads, T, head size]`, each layer in one piece."""
    keys, values = [], []
    for layer, index, crosses in _expert_layers(network):
        key, value = (each.float() for each in caches[index])
        keys.append(_reproject(layer.self_attn.k_proj, key) if crosses else key)
        values.append(_reproject(layer.self_attn.v_proj, value) if crosses else value)
    return torch.stack(keys).transpose(0, 1), torch.stack(values).transpose(0, 1)


def run_expert(network: Any, mask: Tensor, keys: Tensor, values: Tensor, x: Tensor, time: Tensor) -> Tensor:
    """The velocity at `x` `[N, H, W]` and the embedded `time` `[N, width]`, for N / B samples of each context."""
    model, both, size = network.model, network.model.vlm_with_expert, keys.shape[4]
    hidden = model.action_in_proj(x)
    hidden = torch.cat([hidden, time[:, None].expand_as(hidden)], dim=2)
    hidden = model.action_time_mlp_out(functional.silu(model.action_time_mlp_in(hidden)))

    places = torch.arange(x.shape[1], device=x.device)
    after_prefix = _rotation(repeat_rows(mask.sum(1, keepdim=True), len(x) // len(mask)) + places, size)
    from_zero = _rotation(places[None], size)
    visible = Visibility.of(mask, places[:, None] >= places, both.num_attention_heads, both.num_key_value_heads)

    for (layer, _, crosses), *prefix in zip(_expert_layers(network), keys.unbind(1), values.unbind(1), strict=True):
        attention, normed = layer.self_attn, _norm(layer.input_layernorm, hidden)
        query = _heads(attention.q_proj(normed), size)
        if crosses:
            heard = attend_to_prefix(from_zero.rotate(query), (prefix[0], prefix[1]), None, visible)
        else:
            own = after_prefix.rotate(_heads(attention.k_proj(normed), size)), _heads(attention.v_proj(normed), size)
            heard = attend_to_prefix(after_prefix.rotate(query), (prefix[0], prefix[1]), own, visible)
        hidden = hidden + attention.o_proj(heard)
        hidden = hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))
    return model.action_out_proj(_norm(both.lm_expert.norm, hidden))


def _expert_layers(network: Any) -> list[tuple[Any, int, bool]]:
    """Each with the language model's layer that it reads, and whether it attends to that alone and not to itself."""
    both = network.model.vlm_with_expert
    stride, every = both.num_vlm_layers // both.num_expert_layers, both.self_attn_every_n_layers
    layers = []
    for number, layer in enumerate(both.lm_expert.layers):
        index = number * stride
        crosses = "cross" in both.attention_mode and not (every > 0 and index % every == 0)
        layers.append((layer, index, crosses))
    return layers


def _language_layer(
    layer: Any, hidden: Tensor, rotation: Rotation, mask: Tensor, past: Cache | None
) -> tuple[Tensor, Tensor, Tensor]:
    attention, normed = layer.self_attn, _norm(layer.input_layernorm, hidden)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, keys, values = (_heads(project(normed), attention.head_dim) for project in projections)
    query, keys = (rotation.rotate(each).to(values.dtype) for each in (query, keys))
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if past is not None:
        keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
    hidden = hidden + attention.o_proj(attend(query, keys, values, mask))
    return hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden)), keys, values


def _reproject(projection: Any, cache: Tensor) -> Tensor:
    """A layer of cross-attention mixes the heads of `cache` `[B, heads, T, head size]` anew."""
    return _heads(projection(cache.transpose(1, 2).flatten(2)), cache.shape[3]).transpose(1, 2)


def _rotation(positions: Tensor, head_size: int) -> Rotation:
    exponents = 2.0 / head_size * torch.arange(head_size // 2, dtype=torch.float32, device=positions.device)
    return Rotation.by(positions[..., None] / torch.full_like(exponents, _WAVELENGTH).pow(exponents))


def _heads(projected: Tensor, size: int) -> Tensor:
    return projected.unflatten(2, (-1, size))


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[2:], norm.weight, norm.variance_epsilon)
