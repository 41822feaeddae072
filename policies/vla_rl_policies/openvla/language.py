"""Running transformers' Llama layers with any mask, and with keys and values that stay as they are.

`LlamaModel.forward` checkpoints only in training mode, where it drops the cache, and its cache grows in place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Memory = list[tuple[Tensor, Tensor]]
"""By layer, the keys and values `[B, heads, T, head size]` of a stretch of tokens."""


def run_llama(
    llama: Any, embeddings: Tensor, real: Tensor, earlier: Sequence[Memory], *, causal: bool, keep: bool, thrifty: bool
) -> tuple[Tensor, Memory]:
    """The outputs for `embeddings` `[B, T, D]` that follow the `earlier` tokens, and their memory if `keep`.

    `real` `[B, earlier + T]` is false on padding, which takes no position and is seen by no token.
    `thrifty` recomputes each layer in the backward pass.
    """
    count = embeddings.shape[1]
    rotation = llama.rotary_emb(embeddings, real.cumsum(1)[:, -count:] - 1)
    mask = real[:, None, None, :].expand(-1, 1, count, -1)
    if causal:
        mask = mask.tril(real.shape[1] - count)
    hidden, memory = embeddings, []
    for index, layer in enumerate(llama.layers):
        inputs = (layer, hidden, mask, rotation, [stretch[index] for stretch in earlier])
        recompute = thrifty and torch.is_grad_enabled()
        hidden, keys, values = (
            checkpoint(_run_layer, *inputs, use_reentrant=False) if recompute else _run_layer(*inputs)
        )
        if keep:
            memory.append((keys, values))
    return llama.norm(hidden), memory


def _run_layer(
    layer: Any, hidden: Tensor, mask: Tensor, rotation: tuple[Tensor, Tensor], earlier: Memory
) -> tuple[Tensor, Tensor, Tensor]:
    cache = _Cache(earlier)
    hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation, past_key_values=cache)
    return hidden, *cache.added


class _Cache:
    """The one method of transformers' `Cache` that an attention layer calls."""

    def __init__(self, earlier: Memory) -> None:
        self._earlier = earlier

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        self.added = keys.to(values.dtype), values  # under autocast, rotating the keys widens them
        if not self._earlier:
            return self.added
        all_keys, all_values = zip(*self._earlier, self.added, strict=True)
        return torch.cat(all_keys, dim=2), torch.cat(all_values, dim=2)
