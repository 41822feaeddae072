"""PPO's losses, element by element, so that the caller can weight them over micro-batches."""

import torch
from torch import Tensor
from torch.nn import functional

RATIO_LEVELS = ("chunk", "action", "denoising_step")
_HUBER_THRESHOLD = 10.0
_LARGEST_LOG_RATIO = 20.0  # exp of more would overflow the gradient of a term that is clipped anyway


def sum_per_ratio(values: Tensor, level: str) -> Tensor:
    """Per-coordinate `[B, S, C, D]` to `[B, R]`, where R is 1, C or S."""
    if level == "chunk":
        return values.sum(dim=(1, 2, 3))[:, None]
    return values.sum(dim=(1, 3) if level == "action" else (2, 3))


def ratio_mask(log_probs: Tensor, steps: Tensor, level: str) -> Tensor:
    """Which ratios `[B, R]` count: all but those of actions that the episode's end cut off."""
    batch, stochastic, chunk, _ = log_probs.shape
    if level == "action":
        return torch.arange(chunk, device=steps.device) < steps[:, None]
    return torch.ones(batch, 1 if level == "chunk" else stochastic, dtype=torch.bool, device=steps.device)


def masked_share(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """These values' share of a mean over `count` unmasked elements. Zero if there are none."""
    return torch.where(mask, values, 0.0).sum() / max(count, 1)


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip: float, dual_clip: float | None) -> Tensor:
    """The clipped surrogate. The dual clip (Ye et al., 2020) bounds it where the advantage is negative."""
    ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()
    loss = torch.maximum(-ratio * advantage, -ratio.clamp(1 - clip, 1 + clip) * advantage)
    return loss if dual_clip is None else torch.minimum(loss, dual_clip * advantage.abs())


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(p ‖ q) from log(q/p) at samples of p."""
    log_ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    def huber(estimate: Tensor) -> Tensor:
        return functional.huber_loss(estimate, returns, reduction="none", delta=_HUBER_THRESHOLD)

    if clip is None:
        return huber(values)
    return torch.maximum(huber(values), huber(old_values + (values - old_values).clamp(-clip, clip)))
