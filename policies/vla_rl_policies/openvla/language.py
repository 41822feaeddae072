"""Running transformers' Llama layers with any mask, and after a prefix whose keys and values stay as they are.

`LlamaModel.forward` checkpoints only in training mode, where it drops the cache, and it copies the whole cache to
add a token.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from vla_rl_policies.attention import Visibility, attend_to_prefix

ATTENTION = "vla_rl"
"""The `attn_implementation` of a Llama that these functions run."""

Memory = list[tuple[Tensor, Tensor]]
"""By layer, the keys and values `[B, heads, T, head size]` of a stretch of tokens."""


def run_llama(
    llama: Any, embeddings: Tensor, real: Tensor, prefix: Memory | None, *, causal: bool, keep: bool, thrifty: bool
) -> tuple[Tensor, Memory]:
    """The outputs for `embeddings` `[B, T, D]` that follow the `prefix`, if any, and their memory if `keep`.

    `real` `[B, prefix + T]` is false on padding, which takes no position and is seen by no token. Nothing after
    a prefix may be padding. `thrifty` recomputes each layer in the backward pass.
    """
    count, config = embeddings.shape[1], llama.config
    rotation = llama.rotary_emb(embeddings, real.cumsum(1)[:, -count:] - 1)
    own = real.new_ones(count, count).tril() if causal else real.new_ones(count, count)
    mask: Tensor | Visibility
    if prefix is None:
        mask = real[:, None, None, :] & own
    else:
        mask = Visibility.of(real[:, :-count], own, config.num_attention_heads, config.num_key_value_heads)
    hidden, memory = embeddings, []
    for index, layer in enumerate(llama.layers):
        inputs = (layer, hidden, mask, rotation, prefix[index] if prefix else None)
        recompute = thrifty and torch.is_grad_enabled()
        hidden, keys, values = (
            checkpoint(_run_layer, *inputs, use_reentrant=False) if recompute else _run_layer(*inputs)
        )
        if keep:
            memory.append((keys, values))
    return llama.norm(hidden), memory


def _run_layer(
    layer: Any,
    hidden: Tensor,
    mask: Tensor | Visibility,
    rotation: tuple[Tensor, Tensor],
    prefix: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    own: list[Tensor] = []
    hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation, prefix=prefix, own=own)
    return hidden, own[0], own[1]


def _attend(
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    prefix: tuple[Tensor, Tensor] | None,
    own: list[Tensor],
    **options: Any,
) -> tuple[Tensor, None]:
    """What a layer calls, with heads `[B, heads, T, head size]`. It leaves these tokens' keys and values in `own`."""
    keys = keys.to(values.dtype)  # under autocast, rotating the keys widens them
    own += keys, values
    if prefix is None:
        return AttentionInterface()["sdpa"](module, query, keys, values, mask, **options)
    return attend_to_prefix(query.transpose(1, 2), prefix, (keys.transpose(1, 2), values.transpose(1, 2)), mask), None


AttentionInterface.register(ATTENTION, _attend)
