"""`scaled_dot_product_attention` as CUDA dispatches it, after ATen/native/transformers/cuda/sdp_utils.cpp.

Flash and memory-efficient attention are modelled, which every GPU from Ampere on has. cuDNN's, which only some prefer,
is not. Nor are fused kernels with dropout, a mask's gradient or values of another width: those count as the math.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .kernels import FUSED_ATTENTION

_on_host = functional.scaled_dot_product_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options, mask = {"scale": scale, "enable_gqa": enable_gqa}, attn_mask
    if not query.is_cuda:
        return _on_host(query, key, value, mask, dropout_p, is_causal, **options)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = (each.to(dtype) for each in (query, key, value))
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=mask.device))

    with torch.autocast("cuda", enabled=False):
        fusable = not dropout_p and _dense(query, key, value)
        if fusable and mask is None and _flash(query, key, is_causal, enable_gqa):
            return FUSED_ATTENTION(query, key, value, 0.0, is_causal, scale=scale)[0]
        if fusable and _efficient(query, key, mask):
            mask = None if mask is None else _aligned(mask, query, key)
            return FUSED_ATTENTION(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
        if not torch.backends.cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
        return torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, **options
        )[0]


def _dense(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not all(each.ndim == 4 and each.stride(-1) == 1 and each.numel() for each in (query, key, value)):
        return False
    return key.shape == value.shape and len(query) == len(key)


def _flash(query: Tensor, key: Tensor, is_causal: bool, enable_gqa: bool) -> bool:
    heads, key_heads = query.shape[1], key.shape[1]
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and query.itemsize == 2
        and query.shape[-1] <= 256
        and (heads % key_heads == 0 if enable_gqa else heads == key_heads)
        and not (is_causal and query.shape[2] != key.shape[2])
    )


def _efficient(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    """It takes float32 and a mask, but no grouped queries."""
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.itemsize <= 4
        and query.shape[1] == key.shape[1]
        and query.shape[-1] * query.itemsize % 16 == 0
        and (mask is None or (mask.stride(-1) == 1 and not mask.requires_grad))
    )


def _aligned(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """As `preprocess_mask` in attention.cpp, which copies a mask whose rows do not start at multiples of 8."""
    if mask.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if any(stride % 8 for stride in mask.stride()[:-1]):
        mask = functional.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
    return mask.expand(*query.shape[:3], key.shape[2])
