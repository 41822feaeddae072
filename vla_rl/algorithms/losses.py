"""Advantages and losses as plain functions. Losses are per element, so that a caller can weight them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_HUBER_THRESHOLD = 10.0
_LARGEST_WEIGHT = 2.0
_LARGEST_LOG_RATIO = 20.0  # exp of more would overflow the gradient of a term that is clipped anyway


_SIGMA = 0.75  # bin widths
_MARGIN = 3  # bins, or four σ, beyond each end: a target on the range's edge would otherwise decode inward
_FLOOR = 1e-3  # the mass that a new head leaves in every bin, so that any value can soon be learnt


def gae(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Return the generalised advantages `[N]` of whole episodes laid end to end, discounted once per row.

    A truncated episode is continued by `final_values`, the value of its true last observation. Termination
    is worth nothing further, and wins over a truncation in the same row.
    """
    done = terminated | truncated
    next_values = torch.where(done, final_values, values.roll(-1))
    deltas = rewards + gamma * next_values.masked_fill(terminated, 0.0) - values
    advantages, following = [], 0.0
    for delta, last in zip(reversed(deltas.tolist()), reversed(done.tolist()), strict=True):
        following = delta if last else delta + gamma * lam * following
        advantages.append(following)
    return torch.tensor(advantages[::-1], dtype=values.dtype, device=values.device)


def group_advantages(returns: Tensor) -> Tensor:
    """Return each of the `returns` `[groups, G]` standardised within its group (Shao et al., 2024)."""
    return (returns - returns.mean(dim=1, keepdim=True)) / (returns.std(dim=1, keepdim=True) + 1e-6)


def standardise(advantages: Tensor, among: Tensor | None = None) -> Tensor:
    """Return `advantages` with zero mean and unit variance `among` a larger set. Equal ones give zeros."""
    among = advantages if among is None else among
    return (advantages - among.mean()) / (among.std(correction=0) + 1e-6)


def sum_per_ratio(values: Tensor, level: str) -> Tensor:
    """Sum per-coordinate `[B, S, C, D]` to `[B, R]`. R is 1, C, C·D or S for a chunk, action, token or step."""
    if level == "token":
        return values.sum(dim=1).flatten(1)
    if level == "chunk":
        return values.sum(dim=(1, 2, 3))[:, None]
    return values.sum(dim=(1, 3) if level == "action" else (2, 3))


def ratio_mask(log_probs: Tensor, steps: Tensor, level: str) -> Tensor:
    """Return which ratios `[B, R]` count: all but those of actions that the episode's end cut off."""
    batch, stochastic, chunk, width = log_probs.shape
    if level in ("action", "token"):
        executed = torch.arange(chunk, device=steps.device) < steps[:, None]
        return executed.repeat_interleave(width, dim=1) if level == "token" else executed
    return torch.ones(batch, 1 if level == "chunk" else stochastic, dtype=torch.bool, device=steps.device)


def episode_weights(mask: Tensor, episode: Tensor) -> Tensor:
    """Return weights `[N, R]` that add up to 1 in each `episode`, so that long failures do not outweigh successes."""
    lengths = torch.bincount(episode, weights=mask.sum(dim=1).float())
    return mask / lengths[episode, None]


def denoising_discounts(steps: int, discount: float) -> Tensor:
    """Return DPPO's factor `[steps]` on the advantage, from the noisiest step to the cleanest."""
    return discount ** torch.arange(steps - 1, -1, -1.0)


def denoising_clips(steps: int, first: float, last: float) -> Tensor:
    """Return DPPO's clip `[steps]`, which widens exponentially. A single step is the last."""
    progress = torch.linspace(0, 1, steps) if steps > 1 else torch.ones(1)
    return first + (last - first) * (3 * progress).expm1() / math.expm1(3)


def masked_share(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return these values' share of a mean over `count` unmasked elements. Zero if there are none."""
    return torch.where(mask, values, 0.0).sum() / max(count, 1)


def clipped_policy_loss(
    log_ratio: Tensor, advantage: Tensor, below: Tensor, above: Tensor, dual_clip: float | None
) -> Tensor:
    """Return the clipped surrogate loss of each element, with the ratio held within 1 - `below` and 1 + `above`.

    The dual clip (Ye et al., 2020) bounds it where the advantage is negative.
    """
    ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()
    loss = torch.maximum(-ratio * advantage, -ratio.clamp(1 - below, 1 + above) * advantage)
    return loss if dual_clip is None else torch.minimum(loss, dual_clip * advantage.abs())


def behaviour_weights(log_ratio: Tensor) -> Tensor:
    """Return the decoupled objective's importance weights for log(π_old / π_behaviour) (Hilton et al., 2022).

    They are truncated, which bounds their variance for a little bias.
    """
    return log_ratio.clamp(max=math.log(_LARGEST_WEIGHT)).exp()


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Return an unbiased, non-negative estimate of KL(p ‖ q) from log(q/p) at samples of p."""
    log_ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    def huber(estimate: Tensor) -> Tensor:
        return functional.huber_loss(estimate, returns, reduction="none", delta=_HUBER_THRESHOLD)

    if clip is None:
        return huber(values)
    return torch.maximum(huber(values), huber(old_values + (values - old_values).clamp(-clip, clip)))


class HLGauss(nn.Module):
    """Values from `low` to `high` as a classification (Imani and White, 2018; Farebrother et al., 2024)."""

    edges: Tensor

    def __init__(self, low: float, high: float, bins: int = 51) -> None:
        super().__init__()
        self.low, self.high, self.bins = low, high, bins
        self.width = (high - low) / (bins - 2 * _MARGIN)
        self.register_buffer("edges", low + self.width * (torch.arange(bins + 1) - _MARGIN), persistent=False)

    def probabilities(self, targets: Tensor) -> Tensor:
        """Return `[..., bins]`: the mass that a Gaussian around each target puts in each bin."""
        below = torch.special.ndtr((self.edges - targets.clamp(self.low, self.high)[..., None]) / (_SIGMA * self.width))
        return below.diff() / (below[..., -1:] - below[..., :1])

    def logits_near_zero(self) -> Tensor:
        """Return the bias `[bins]` of a new head. Equal logits would value every state at the middle of the range."""
        return (self.probabilities(torch.tensor(0.0)) + _FLOOR).log()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -(self.probabilities(targets) * logits.log_softmax(dim=-1)).sum(dim=-1)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1) @ (self.edges[:-1] + self.width / 2)
