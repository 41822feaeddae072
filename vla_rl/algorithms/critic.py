"""The value network. It reads frozen features, so its gradients never reach the policy."""

import torch
from torch import Tensor, nn

_HIDDEN = 256


class Critic(nn.Module):
    def __init__(self, feature_size: int, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.layers = nn.Sequential(
                nn.Linear(feature_size + 1, _HIDDEN),
                nn.LayerNorm(_HIDDEN),
                nn.SiLU(),
                nn.Linear(_HIDDEN, _HIDDEN),
                nn.SiLU(),
            )
            self.value = nn.Linear(_HIDDEN, 1)
            nn.init.normal_(self.value.weight, std=0.01 / _HIDDEN**0.5)  # far below any reward
        nn.init.zeros_(self.value.bias)

    def forward(self, features: Tensor, time_left: Tensor) -> Tensor:
        """Values `[B]` of features `[B, F]` with a fraction `time_left` `[B]` of the episode to go."""
        return self.value(self.layers(torch.cat([features, 4 * time_left[:, None] - 2], dim=1)))[:, 0]
