"""The encoder, the actor's head and the critics."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.algorithms.hl_gauss import HLGauss
from vla_rl.algorithms.off_policy.inputs import InputSpec, Percept

_KEYPOINTS = 32
_SMALLEST_SCALE = 0.01  # of an input that hardly varied during the warm-up
_INPUT_LIMIT = 10.0  # standard deviations


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Networks that are built within start from weights that `seed` decides."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def random_shift(frames: Tensor, pixels: int, generator: torch.Generator) -> Tensor:
    """Each of `frames` `[B, cameras, H, W, 3]` moved by up to `pixels` each way, repeating its edges (DrQ)."""
    if not pixels or not frames.numel():
        return frames
    height, width = frames.shape[2:4]
    flat = frames.flatten(0, 1)
    down, right = torch.randint(-pixels, pixels + 1, (2, len(flat), 1), generator=generator).to(frames.device)
    rows = (torch.arange(height, device=frames.device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=frames.device) + right).clamp(0, width - 1)
    rows = rows + height * torch.arange(len(flat), device=frames.device)[:, None]
    places = (width * rows[:, :, None] + columns[:, None, :]).flatten()
    return flat.reshape(-1, 3).index_select(0, places).view_as(frames)


class Eye(nn.Module):
    """One camera: three convolutions, and where each channel of the last responds (a spatial softmax)."""

    size = 2 * _KEYPOINTS

    def __init__(self) -> None:
        super().__init__()
        self.maps = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, _KEYPOINTS, 1),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for layer in self.maps[::2]:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 `[B, H, W, 3]` to `[B, size]`."""
        maps = self.maps(frames.permute(0, 3, 1, 2).float().mul_(1 / 64).sub_(2.0))
        grid = torch.cartesian_prod(*(torch.linspace(-3, 3, n, device=maps.device) for n in maps.shape[2:]))
        return (grid.T @ maps.permute(0, 2, 3, 1).flatten(1, 2).softmax(dim=1)).flatten(1)


class Encoder(nn.Module):
    """Shared by the actor and the critics, and trained by the critics alone."""

    mean: Tensor
    scale: Tensor
    least_scale: Tensor

    def __init__(self, senses: InputSpec, base_size: int) -> None:
        super().__init__()
        self.eyes = nn.ModuleList(Eye() for _ in senses.cameras)
        self.size = senses.vector_size + base_size + Eye.size * len(self.eyes)
        self.register_buffer("mean", torch.zeros(senses.vector_size + base_size))
        self.register_buffer("scale", torch.ones(senses.vector_size + base_size))
        self.register_buffer("least_scale", torch.full_like(self.scale, _SMALLEST_SCALE), persistent=False)

    def require_scales(self, least: list[float]) -> None:
        """Of the first inputs."""
        self.least_scale[: len(least)].clamp_(min=self.scale.new_tensor(least))

    def fit(self, vectors: Tensor, bases: Tensor) -> None:
        numbers = torch.cat([vectors, bases], dim=1)
        self.mean.copy_(numbers.mean(dim=0))
        self.scale.copy_(numbers.std(dim=0, correction=0)).clamp_(min=self.least_scale)

    def forward(self, percept: Percept) -> Tensor:
        """Features `[B, size]`."""
        numbers = (torch.cat([percept.vector, percept.base], dim=1) - self.mean) / self.scale
        seen = [eye(percept.frames[:, camera]) for camera, eye in enumerate(self.eyes)]
        return torch.cat([numbers.clamp(-_INPUT_LIMIT, _INPUT_LIMIT), *seen], dim=1)


def new_head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """An actor's. Its outputs start at exactly zero."""
    last = nn.Linear(hidden, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), last
    )


class Critics(nn.Module):
    """E independent two-layer LayerNorm MLPs, run as one batch. Values are discounted chances of success."""

    def __init__(self, members: int, inputs: int, hidden: int, histogram: HLGauss | None) -> None:
        super().__init__()
        self.histogram = histogram
        sizes = list(pairwise((inputs, hidden, hidden, histogram.bins if histogram else 1)))
        self.weights = nn.ParameterList(
            torch.empty(members, before, after).uniform_(-1, 1) / math.sqrt(before) for before, after in sizes
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, after) for _, after in sizes)
        self.weights[-1].data.mul_(0.01)
        if histogram:
            self.biases[-1].data.copy_(histogram.logits_near_zero())

    def forward(self, features: Tensor, actions: Tensor, members: Tensor | None = None) -> Tensor:
        """Values `[E, B]`, or those of the `members` alone."""
        outputs = self._outputs(features, actions, members)
        return self.histogram.decode(outputs) if self.histogram else outputs[..., 0]

    def loss(self, features: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        """`[E, B]`: each member's own error against the `targets` `[B]`."""
        outputs = self._outputs(features, actions, None)
        return self.histogram.loss(outputs, targets) if self.histogram else (outputs[..., 0] - targets) ** 2

    def _outputs(self, features: Tensor, actions: Tensor, members: Tensor | None) -> Tensor:
        x = torch.cat([features, actions], dim=1)[None]
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if members is not None:
                weight, bias = weight[members], bias[members]
            if depth:
                x = functional.layer_norm(x, x.shape[2:]).relu()
            x = torch.baddbmm(bias, x.expand(len(weight), -1, -1), weight)
        return x
