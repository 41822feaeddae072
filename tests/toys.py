"""A policy for the line of `toy_sims.py`, whose right answers can be worked out by hand."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.toy_sims import ACTION
from vla_rl.contracts import Camera, Conventions
from vla_rl.policy import Batch, FlowPolicy, Policy, PolicyConfig
from vla_rl.storage import write_tensors

ARGUMENTS = ("sim._target_=tests.toy_sims.LineConfig", "policy._target_=tests.toys.ToyConfig", "device=cpu")


@dataclass(frozen=True)
class Position(Batch):
    x: torch.Tensor


class Toy(Policy):
    """All but the head. It sees its position, and has a trainable mean action."""

    label, horizon, width, chunk, feature_size = "toy", 3, 3, 2, 1
    conventions = Conventions(ACTION, {"scene": Camera("scene")}, state=("x",))

    def __init__(self, mean=0.3):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.full((self.horizon, self.width), float(mean)))
        self.encoded = 0

    def encode(self, observation):
        self.encoded += len(observation)
        return Position(torch.from_numpy(self.conventions.state_vector(observation)))

    def features(self, context):
        return context.x

    def to_env(self, actions, context):
        return actions[..., :2]

    def from_env(self, actions, context):
        return torch.nn.functional.pad(actions, (0, 1))

    def save(self, folder):
        write_tensors(folder / "toy.safetensors", self.state_dict())


class GaussianFlow(Toy, FlowPolicy):
    """The exact velocity of data N(mean, spread²)."""

    def __init__(self, mean=0.3, spread=0.5, steps=4, wobble=0.0):
        super().__init__(mean)
        self.spread, self.denoising_steps, self.wobble = spread, steps, wobble

    def forward(self, context, x, time):
        t, s = time[:, None, None], self.spread
        slope = (t - (1 - t) * s**2) / ((1 - t) ** 2 * s**2 + t**2)
        velocity = slope * (x - (1 - t) * self.mean) - self.mean
        return velocity + self.wobble * torch.randn_like(x) if self.wobble else velocity


@dataclass
class ToyConfig(PolicyConfig):
    mean: float = 0.3
    wobble: float = 0.0

    def load(self, spec, device):
        return GaussianFlow(self.mean, wobble=self.wobble)


def rngs(count, seed=0):
    return [np.random.default_rng([seed, row]) for row in range(count)]


def nowhere(count):
    return Position(torch.zeros(count, 1))
