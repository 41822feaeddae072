"""SmolVLA's two transformers on LeRobot 0.7.1's modules: the language model, and the expert over the actions.

LeRobot's own loop can neither continue a prefix nor use gradient checkpointing, and in every denoising step it copies,
expands and projects the keys and values again. This module replaces it, and holds SmolVLA's one scoped patch.
"""

import copy
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from lerobot.policies.smolvla import smolvlm_with_expert
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from torch import Tensor, nn
from torch.nn import functional

from vla_rl_policies.attention import AttentionBias, RotaryEmbedding, attend, attend_to_prefix, repeat_rows
from vla_rl_policies.lerobot.checkpoint import STATE
from vla_rl_policies.lerobot.network import checkpointed, enable_checkpointing
from vla_rl_policies.smolvla.checkpoint import IMAGE_MARKS

_KEYS_AND_VALUES = ("input_layernorm", "self_attn.k_proj", "self_attn.v_proj")

Cache = tuple[Tensor, Tensor]
"""Keys and values."""

_WAVELENGTH = 10_000  # LeRobot's, whatever the VLM's config says


def build_on_meta(config: Any, vlm: Path, tokenizer: Any) -> SmolVLAPolicy:
    """Build LeRobot's policy in float32 on the meta device, with every weight trainable."""
    plain = copy.deepcopy(config)
    plain.vlm_model_name, plain.load_vlm_weights = str(vlm), False
    plain.rtc_config, plain.compile_model, plain.use_cache = None, False, True
    plain.train_expert_only, plain.prefix_length = True, 0  # the padding to a `prefix_length` is masked
    # LeRobot loads the VLM's whole processor for two token ids, and here they would end up on the meta device.
    processor = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=0, global_image_token_id=0))
    loader = SimpleNamespace(from_pretrained=lambda *_, **__: processor)
    with (
        torch.device("meta"),
        mock.patch.object(smolvlm_with_expert, "AutoProcessor", loader),
        redirect_stdout(io.StringIO()),
    ):
        network = SmolVLAPolicy(plain)
    if plain.add_image_special_tokens:
        marks = torch.tensor(tokenizer.convert_tokens_to_ids(list(IMAGE_MARKS.values())))
        network.model.global_image_start_token, network.model.image_end_token = marks, marks[:1]
    # LeRobot rotates by a function of its own, and no checkpoint stores these buffers.
    get_language_model(network).rotary_emb = network.model.vlm_with_expert.lm_expert.rotary_emb = None
    return network.float().requires_grad_(True).eval()


def embed_prefix(
    network: SmolVLAPolicy, images: dict[str, Tensor], tokens: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Embed the cameras in `images` and then the text. Returns the embeddings `[B, T, width]` and mask `[B, T]`.

    LeRobot appends masked blank images for empty cameras. They get no attention and take no position, so they are left
    out, unless the model puts special tokens around each image, which LeRobot does not mask.
    """
    pixels, pixel_masks = network.prepare_images(images)
    kept = None if network.config.add_image_special_tokens else len(images)
    no_state = pixels[0].new_zeros(len(tokens), network.config.max_state_dim)
    embeddings, mask, _ = network.model.embed_prefix(pixels[:kept], pixel_masks[:kept], tokens, mask, no_state)
    return embeddings[:, :-1].float(), mask[:, :-1]


def embed_state(network: SmolVLAPolicy, state: Tensor) -> Tensor:
    """Embed a normalised state `[B, S]` as one token `[B, 1, width]`."""
    return network.model.state_proj(network.prepare_state({STATE: state}))[:, None]


def run_language(network: Any, hidden: Tensor, mask: Tensor, past: Cache | None = None) -> tuple[Tensor, list[Cache]]:
    """Run S tokens that attend to each other. Returns outputs `[B, S, width]` and each layer's keys and values.

    The tokens also attend to `past` `[B, layers, heads, T - S, head size]`. `mask` `[B, T]` and the returned keys and
    values `[B, heads, T, head size]` cover the past tokens first.
    """
    layers, caches = get_language_model(network).layers, []
    rotation = _rotation((mask.cumsum(1) - 1)[:, -hidden.shape[1] :], layers[0].self_attn.head_dim)
    for index, layer in enumerate(layers):
        before = None if past is None else (past[0][:, index], past[1][:, index])
        hidden, keys, values = checkpointed(_language_layer, layer, hidden, rotation, mask, before)
        caches.append((keys, values))
    return get_language_model(network).norm(hidden), caches


def expert_cache(network: Any, caches: Sequence[Cache]) -> Cache:
    """The keys and values for the expert: float32 `[B, layers, heads, T, head size]`, contiguous by layer."""
    keys, values = [], []
    for layer, index, cross_attends in _expert_layers(network):
        key, value = (each.float() for each in caches[index])
        keys.append(_reproject(layer.self_attn.k_proj, key) if cross_attends else key)
        values.append(_reproject(layer.self_attn.v_proj, value) if cross_attends else value)
    return torch.stack(keys).transpose(0, 1), torch.stack(values).transpose(0, 1)


def run_expert(network: Any, mask: Tensor, keys: Tensor, values: Tensor, x: Tensor, time: Tensor) -> Tensor:
    """Return the velocity at `x` `[N, H, W]` and the embedded `time` `[N, width]`, for N / B samples per context."""
    model, both, size = network.model, network.model.vlm_with_expert, keys.shape[4]
    hidden = model.action_in_proj(x)
    hidden = torch.cat([hidden, time[:, None].expand_as(hidden)], dim=2)
    hidden = model.action_time_mlp_out(functional.silu(model.action_time_mlp_in(hidden)))

    positions = torch.arange(x.shape[1], device=x.device)
    after_prefix = _rotation(repeat_rows(mask.sum(1, keepdim=True), len(x) // len(mask)) + positions, size)
    from_zero = _rotation(positions[None], size)
    bias = AttentionBias.from_masks(
        mask, positions[:, None] >= positions, both.num_attention_heads, both.num_key_value_heads
    )

    for (layer, _, cross_attends), *prefix in zip(
        _expert_layers(network), keys.unbind(1), values.unbind(1), strict=True
    ):
        attention, normed = layer.self_attn, _norm(layer.input_layernorm, hidden)
        query = _heads(attention.q_proj(normed), size)
        if cross_attends:
            attended = attend_to_prefix(from_zero.rotate(query), (prefix[0], prefix[1]), None, bias)
        else:
            own = after_prefix.rotate(_heads(attention.k_proj(normed), size)), _heads(attention.v_proj(normed), size)
            attended = attend_to_prefix(after_prefix.rotate(query), (prefix[0], prefix[1]), own, bias)
        hidden = hidden + attention.o_proj(attended)
        hidden = hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))
    return model.action_out_proj(_norm(both.lm_expert.norm, hidden))


def get_backbone(network: SmolVLAPolicy) -> Any:
    """SmolVLM2: the vision tower, its connector, the language model and a text head that nothing reads."""
    return network.model.vlm_with_expert.vlm


def get_language_model(network: SmolVLAPolicy) -> Any:
    return get_backbone(network).model.text_model


def train_backbone(network: SmolVLAPolicy) -> None:
    """Unfreeze every part of the backbone on which an action depends."""
    vlm = get_backbone(network).model
    for module in (
        vlm.vision_model,
        vlm.connector,
        vlm.text_model.embed_tokens,
        *_used_language_modules(network).values(),
    ):
        module.requires_grad_(True)
    enable_checkpointing(vlm.vision_model.encoder.layers)


def lora_targets(network: SmolVLAPolicy) -> str:
    """A regex for the language model's matrices that an action depends on."""
    names = (
        name
        for prefix, part in _used_language_modules(network).items()
        for name, module in part.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear)
    )
    return rf".*\.text_model\.layers\.({'|'.join(names)})"


def _used_language_modules(network: SmolVLAPolicy) -> dict[str, nn.Module]:
    """The parts of the language model's layers that lead to keys and values which the expert reads, by name."""
    both, layers = network.model.vlm_with_expert, get_language_model(network).layers
    last = both.num_vlm_layers - both.num_vlm_layers // both.num_expert_layers
    names = [*map(str, range(last)), *(f"{last}.{part}" for part in _KEYS_AND_VALUES)]
    return {name: layers.get_submodule(name) for name in names}


def _expert_layers(network: Any) -> list[tuple[Any, int, bool]]:
    """List each expert layer, the index of the language layer that it reads, and whether it only cross-attends."""
    both = network.model.vlm_with_expert
    stride, every = both.num_vlm_layers // both.num_expert_layers, both.self_attn_every_n_layers
    layers = []
    for number, layer in enumerate(both.lm_expert.layers):
        index = number * stride
        cross_attends = "cross" in both.attention_mode and not (every > 0 and index % every == 0)
        layers.append((layer, index, cross_attends))
    return layers


def _language_layer(
    layer: Any, hidden: Tensor, rotation: RotaryEmbedding, mask: Tensor, past: Cache | None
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
    """Apply a cross-attention layer's own `projection` to keys or values `[B, heads, T, head size]`."""
    return _heads(projection(cache.transpose(1, 2).flatten(2)), cache.shape[3]).transpose(1, 2)


def _rotation(positions: Tensor, head_size: int) -> RotaryEmbedding:
    exponents = 2.0 / head_size * torch.arange(head_size // 2, dtype=torch.float32, device=positions.device)
    return RotaryEmbedding.from_angles(positions[..., None] / torch.full_like(exponents, _WAVELENGTH).pow(exponents))


def _heads(projected: Tensor, size: int) -> Tensor:
    return projected.unflatten(2, (-1, size))


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[2:], norm.weight, norm.variance_epsilon)
