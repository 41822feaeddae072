"""The value network. It reads stored features, so its gradients never reach the policy."""

import torch
from torch import Tensor, nn

from vla_rl.algorithms.hl_gauss import HLGauss
from vla_rl.algorithms.losses import value_loss

_HIDDEN = 256


class Critic(nn.Module):
    """Inputs are features `[B, F]`, and the fraction `time_left` `[B]` of the episode that is still to go."""

    def __init__(self, feature_size: int, seed: int, histogram: HLGauss | None = None) -> None:
        super().__init__()
        self.histogram = histogram
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.layers = nn.Sequential(
                nn.Linear(feature_size + 1, _HIDDEN),
                nn.LayerNorm(_HIDDEN),
                nn.SiLU(),
                nn.Linear(_HIDDEN, _HIDDEN),
                nn.SiLU(),
            )
            self.value = nn.Linear(_HIDDEN, histogram.bins if histogram else 1)
            nn.init.normal_(self.value.weight, std=0.01 / _HIDDEN**0.5)  # far below any reward
        self.value.bias.data.copy_(histogram.logits_near_zero() if histogram else torch.zeros(1))

    def forward(self, features: Tensor, time_left: Tensor) -> Tensor:
        """Values `[B]`."""
        output = self._output(features, time_left)
        return self.histogram.decode(output) if self.histogram else output[:, 0]

    def loss(self, features: Tensor, time_left: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
        """`[B]`. A histogram needs no clipping to the `old` values: its gradients are bounded already."""
        output = self._output(features, time_left)
        return self.histogram.loss(output, returns) if self.histogram else value_loss(output[:, 0], old, returns, clip)

    def _output(self, features: Tensor, time_left: Tensor) -> Tensor:
        return self.value(self.layers(torch.cat([features, 4 * time_left[:, None] - 2], dim=1)))
