"""The off-policy critics: an ensemble that values an action in a state."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.algorithms.losses import HLGauss

_HUBER_THRESHOLD = 0.1  # standard deviations of a feature: a contact's sudden change must not outweigh the rest


class Critics(nn.Module):
    """E independent two-layer LayerNorm MLPs, run as one batch.

    With `lookahead`, one more MLP predicts how an action changes the first so many features, and the critics read the
    features after that change. A step's reward is one noisy number, but its change of features is many exact ones. So
    the model learns from few steps what an action does, and the critics need learn only which states are good.
    """

    def __init__(self, members: int, inputs: int, hidden: int, histogram: HLGauss | None, lookahead: int = 0) -> None:
        super().__init__()
        self.inputs, self.histogram = inputs, histogram
        sizes = list(pairwise((inputs, hidden, hidden, histogram.bins if histogram else 1)))
        self.weights = nn.ParameterList(
            torch.empty(members, before, after).uniform_(-1, 1) / math.sqrt(before) for before, after in sizes
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, after) for _, after in sizes)
        self.weights[-1].data.mul_(0.01)
        if histogram:
            self.biases[-1].data.copy_(histogram.logits_near_zero())
        self.dynamics = new_head(inputs, hidden, lookahead) if lookahead else None

    @classmethod
    def like(cls, weights: Mapping[str, Tensor]) -> "Critics":
        """Return critics into which the `state_dict` `weights` can be loaded."""
        histogram = HLGauss(0.0, 1.0) if weights["weights.2"].shape[2] > 1 else None
        members, inputs, hidden = weights["weights.0"].shape
        return cls(members, inputs, hidden, histogram, len(weights.get("dynamics.5.bias", ())))

    def forward(self, features: Tensor, actions: Tensor, members: Tensor | None = None) -> Tensor:
        """Values `[E, B]`, or those of the `members` alone."""
        x = torch.cat([features, actions], dim=1)
        outputs = self._outputs(x if self.dynamics is None else _changed(x, self.dynamics(x)), members)
        return self.histogram.decode(outputs) if self.histogram else outputs[..., 0]

    def loss(self, features: Tensor, actions: Tensor, targets: Tensor, changes: Tensor | None = None) -> Tensor:
        """`[E, B]`: each member's own error against the `targets` `[B]`.

        With lookahead, that of the predicted `changes` `[B, lookahead]` is added. They are NaN where they are unknown.
        """
        x, added = torch.cat([features, actions], dim=1), None
        if self.dynamics is not None:
            assert changes is not None
            predicted = self.dynamics(x)
            wanted = changes.where(changes.isfinite(), predicted.detach())
            added = functional.smooth_l1_loss(predicted, wanted, reduction="none", beta=_HUBER_THRESHOLD).mean(dim=1)
            x = _changed(x, predicted.detach())
        outputs = self._outputs(x, None)
        loss = self.histogram.loss(outputs, targets) if self.histogram else (outputs[..., 0] - targets) ** 2
        return loss if added is None else loss + added

    def _outputs(self, x: Tensor, members: Tensor | None) -> Tensor:
        x = x[None]
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if members is not None:
                weight, bias = weight[members], bias[members]
            if depth:
                x = functional.layer_norm(x, x.shape[2:]).relu()
            x = torch.baddbmm(bias, x.expand(len(weight), -1, -1), weight)
        return x


def _changed(x: Tensor, change: Tensor) -> Tensor:
    return x + functional.pad(change, (0, x.shape[1] - change.shape[1]))


def new_head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Return a small MLP whose outputs start at exactly zero."""
    last = nn.Linear(hidden, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), last
    )
