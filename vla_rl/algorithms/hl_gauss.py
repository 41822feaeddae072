"""Values as a classification: HL-Gauss (Imani and White, 2018; Farebrother et al., 2024)."""

import torch
from torch import Tensor, nn

_SIGMA = 0.75  # bin widths
_MARGIN = 3  # bins, or four σ, beyond each end: a target on the range's edge would otherwise decode inward
_FLOOR = 1e-3  # the mass that a new head leaves in every bin, so that any value can soon be learnt


class HLGauss(nn.Module):
    edges: Tensor

    def __init__(self, low: float, high: float, bins: int = 51) -> None:
        super().__init__()
        self.low, self.high, self.bins = low, high, bins
        self.width = (high - low) / (bins - 2 * _MARGIN)
        self.register_buffer("edges", low + self.width * (torch.arange(bins + 1) - _MARGIN), persistent=False)

    def probabilities(self, targets: Tensor) -> Tensor:
        """`[..., bins]`: the mass that a Gaussian around each target puts in each bin."""
        below = torch.special.ndtr((self.edges - targets.clamp(self.low, self.high)[..., None]) / (_SIGMA * self.width))
        return below.diff() / (below[..., -1:] - below[..., :1])

    def logits_near_zero(self) -> Tensor:
        """`[bins]`: the bias of a new head. Equal logits would value every state at the middle of the range."""
        return (self.probabilities(torch.tensor(0.0)) + _FLOOR).log()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -(self.probabilities(targets) * logits.log_softmax(dim=-1)).sum(dim=-1)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1) @ (self.edges[:-1] + self.width / 2)
