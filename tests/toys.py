"""A simulator and a policy whose right answers can be worked out by hand, and that fail on request."""

import os
import time
from dataclasses import dataclass

import numpy as np
import torch

from vla_rl.contracts import ActionSpec, Camera, Conventions, EnvSpec, Task, World, WorldConfig
from vla_rl.policy import Batch, FlowPolicy, Policy, PolicyConfig
from vla_rl.storage import write_tensors

ACTION = ActionSpec(size=2)
ARGUMENTS = ("sim._target_=tests.toys.LineConfig", "policy._target_=tests.toys.ToyConfig", "device=cpu")


class Line(World):
    """A point that succeeds on passing x = goal. Its frames show how many actions it has executed."""

    def __init__(self, config):
        self.config = config

    def reset(self, episode):
        self.x, self.count = np.random.default_rng(episode.start_seed).uniform(-0.1, 0.1), 0

    def act(self, action):
        if self.config.fault == "die":
            os._exit(3)
        if self.config.fault == "freeze":
            time.sleep(60)
        if self.config.fault == "raise":
            raise KeyError("a bug in the simulator")
        self.x, self.count = self.x + float(action[0]), self.count + 1
        return self.x > self.config.goal

    def observe(self):
        return {"scene": np.full((4, 6, 3), self.count, np.uint8)}, {"x": np.array([self.x])}


@dataclass
class LineConfig(WorldConfig):
    suite: str = "line"
    workers: int | None = 0
    goal: float = 2.5
    fault: str | None = None
    instruction: str = "go right"

    def describe(self):
        tasks = [Task(0, "right", self.instruction, 6, test_states=500), Task(1, "again", "go on", 6)]
        return EnvSpec("line", self.suite, self.choose_tasks(tasks), {"scene": (4, 6)}, {"x": 1}, ACTION)

    def make_world(self):
        return Line(self)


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
