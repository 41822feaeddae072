"""Attention over a cached prefix, with the position and time embeddings that the flow experts use.

Several query heads share each key head. They are treated as extra queries of that head, and so are all the samples of
one context. The cached keys and values are then read in place, and never copied, concatenated or expanded.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class RotaryEmbedding:
    """Rotary position embedding (Su et al., 2021), which pairs a head's first half with its second."""

    cos: Tensor  # [B, T, 1, head size]
    sin: Tensor  # likewise, negated in the first half

    @classmethod
    def from_angles(cls, angles: Tensor, dtype: torch.dtype = torch.float32) -> Self:
        """Build the embedding that rotates by `angles` `[B, T, head size / 2]`."""
        signed = torch.cat([-angles, angles], dim=2)[:, :, None]
        return cls(signed.cos().to(dtype), signed.sin().to(dtype))

    def rotate(self, heads: Tensor) -> Tensor:
        """Rotate queries or keys `[B, T, heads, head size]`."""
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[3] // 2, dims=3), self.sin)


class TimeEmbedding(nn.Module):
    """π0's sinusoidal embedding of the flow's time. The shortest periods need float64."""

    frequencies: Tensor

    def __init__(self, width: int, min_period: float, max_period: float) -> None:
        super().__init__()
        periods = min_period * (max_period / min_period) ** torch.linspace(0, 1, width // 2, dtype=torch.float64)
        self.register_buffer("frequencies", 2 * math.pi / periods, persistent=False)

    def forward(self, time: Tensor) -> Tensor:
        """Embed `time` `[N]` as float32 `[N, width]`."""
        angles = time[:, None] * self.frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=1).float()


@dataclass(frozen=True)
class AttentionBias:
    """The additive attention mask of S new tokens: 0 where they may attend, and -inf elsewhere."""

    prefix: Tensor  # [B * key heads, 1, T]
    own: Tensor  # [S * query heads per key head, S]

    @classmethod
    def from_masks(cls, prefix_mask: Tensor, own_mask: Tensor, heads: int, key_heads: int) -> Self:
        """`prefix_mask` `[B, T]` and `own_mask` `[S, S]` are true where a token may attend."""
        prefix = repeat_rows(torch.where(prefix_mask, 0.0, -math.inf), key_heads)
        return cls(prefix[:, None], repeat_rows(torch.where(own_mask, 0.0, -math.inf), heads // key_heads))


def repeat_rows(rows: Tensor, times: int) -> Tensor:
    """Like `repeat_interleave` along the first axis, but without a copy if `times` is 1."""
    return rows[:, None].expand(-1, times, *rows.shape[1:]).flatten(0, 1)


def contiguous_by_layer(cache: Tensor) -> Tensor:
    """Convert keys or values `[B, layers, heads, T, head size]` to float32, with each layer contiguous."""
    if cache.shape[2] == 1:  # a layer's batch then has one stride already
        return cache.float()
    return cache.transpose(0, 1).contiguous().float().transpose(0, 1)


def attend_to_prefix(
    query: Tensor, prefix: tuple[Tensor, Tensor], own: tuple[Tensor, Tensor] | None, bias: AttentionBias
) -> Tensor:
    """Attend with `query` `[N, S, heads, head size]`, and return `[N, S, heads * head size]`.

    `prefix` holds the keys and values `[B, key heads, T, head size]` of B contexts, each of which serves N / B
    consecutive samples. `own` holds those of the samples' own tokens, `[N, S, key heads, head size]`, or is None if
    these tokens do not attend to each other.
    """
    contexts, key_heads, length, size = prefix[0].shape
    samples, tokens, scale = len(query) // contexts, query.shape[1], size**-0.5
    keys, values = (each.flatten(0, 1) for each in prefix)

    def by_key_head(heads: Tensor) -> Tensor:
        """Regroup as `[B * key heads * samples, rows, head size]`."""
        split = heads.reshape(contexts, samples, tokens, key_heads, -1, size)
        return split.permute(0, 3, 1, 2, 4, 5).reshape(len(keys) * samples, -1, size)

    queries = by_key_head(query)
    scores = torch.baddbmm(bias.prefix, queries.view(len(keys), -1, size), keys.mT, alpha=scale)
    if own is None:
        attended = torch.bmm(scores.softmax(dim=2), values)
    else:
        own_scores = torch.baddbmm(bias.own, queries, by_key_head(own[0]).mT, alpha=scale)
        joined = torch.cat([scores.view(len(queries), -1, length), own_scores], dim=2)
        to_prefix, to_own = joined.softmax(dim=2).split([length, tokens], dim=2)
        attended = torch.bmm(to_prefix.reshape(len(keys), -1, length), values)
        attended = torch.baddbmm(attended.view(queries.shape), to_own, by_key_head(own[1]))
    attended = attended.view(contexts, key_heads, samples, tokens, -1)
    return attended.permute(0, 2, 3, 1, 4).reshape(len(query), tokens, -1)


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend with `query` `[B, S, heads, head size]` by PyTorch's fused kernels. Returns `[B, S, heads * head size]`.

    Every query sees the `keys` and `values` `[B, key heads, T, head size]` where `mask` `[B, T]` is true.
    """
    queries = query.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    attended = functional.scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask[:, None, None])
    return attended.unflatten(2, queries.shape[2:4]).transpose(1, 2).flatten(2)
