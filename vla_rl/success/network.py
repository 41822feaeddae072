"""A small convolutional network from frames, state and task to the logit of success."""

import torch
from torch import Tensor, nn

from vla_rl.success.inputs import Batch, Inputs

_CHANNELS, _GRID, _SEEN, _TASK, _HIDDEN = 32, 4, 64, 32, 128
_LEAST_SPREAD = 1e-3  # metres or radians: what hardly moved in the labels is not magnified without bound


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class _Eye(nn.Module):
    """One camera. The task scales and shifts the channels halfway (FiLM, Perez et al. 2018)."""

    def __init__(self) -> None:
        super().__init__()
        self.early = nn.Sequential(_convolution(3, 16, 4), _convolution(16, _CHANNELS, 3))
        self.film = nn.Linear(_TASK, 2 * _CHANNELS)
        self.late = nn.Sequential(
            _convolution(_CHANNELS, _CHANNELS, 3),
            _convolution(_CHANNELS, _CHANNELS, 3),
            nn.AdaptiveMaxPool2d(_GRID),
            nn.Flatten(),
            nn.Linear(_CHANNELS * _GRID**2, _SEEN),
            nn.ReLU(),
        )

    def forward(self, frames: Tensor, task: Tensor) -> Tensor:
        maps = self.early(frames.permute(0, 3, 1, 2).float() / 127.5 - 1)
        scale, shift = self.film(task)[..., None, None].chunk(2, dim=1)
        return self.late(maps * (1 + scale) + shift)


class Network(nn.Module):
    state_mean: Tensor
    state_spread: Tensor

    def __init__(self, inputs: Inputs, seed: int = 0) -> None:
        super().__init__()
        state = sum(inputs.state.values())
        self.register_buffer("state_mean", torch.zeros(state))
        self.register_buffer("state_spread", torch.ones(state))
        with torch.random.fork_rng(devices=[]):  # loading a classifier must not change a run's random numbers
            torch.default_generator.manual_seed(seed)
            self.tasks = nn.Embedding(len(inputs.instructions), _TASK)
            self.eyes = nn.ModuleList(_Eye() for _ in inputs.cameras)
            self.head = nn.Sequential(
                nn.Linear(len(inputs.cameras) * _SEEN + state + _TASK, _HIDDEN),
                nn.ReLU(),
                nn.Linear(_HIDDEN, _HIDDEN),
                nn.ReLU(),
                nn.Linear(_HIDDEN, 1),
            )

    def standardise(self, state: Tensor) -> None:
        """Take the moments of `state` `[N, n]`."""
        self.state_mean.copy_(state.mean(dim=0))
        self.state_spread.copy_((state - self.state_mean).square().mean(dim=0).sqrt().clamp(min=_LEAST_SPREAD))

    def forward(self, batch: Batch) -> Tensor:
        """Logits `[B]`."""
        task = self.tasks(batch.tasks)
        seen = [eye(batch.frames[:, camera], task) for camera, eye in enumerate(self.eyes)]
        state = (batch.state - self.state_mean) / self.state_spread
        return self.head(torch.cat([*seen, state, task], dim=1))[:, 0]
