"""A policy for the toy line that has everything which makes sharding hard."""

from dataclasses import dataclass

import torch
from torch import nn

from tests.toys import GaussianFlow
from vla_rl.policy import PolicyConfig

ARGUMENTS = ("sim._target_=tests.toy_sims.LineConfig", "policy._target_=tests.distributed.layered.LayeredConfig")


class Keys(nn.Module):
    """Like a backbone's last layer: its keys are used, and its output is not."""

    def __init__(self):
        super().__init__()
        self.keys, self.out = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, hidden, cache):
        cache.append(self.keys(hidden))
        return self.out(hidden)


class Layered(GaussianFlow):
    def __init__(self, poisoned=False):
        super().__init__(mean=0.45, steps=2)
        self.poisoned = poisoned
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.frozen = nn.Linear(1, 5).requires_grad_(False)
            self.last, self.unused, self.read = Keys(), nn.Linear(2, 2), nn.Linear(5, 5, bias=False)
            self.wide = nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 5))
            self.one_row = nn.Linear(5, 1)

    def forward(self, context, x, time):
        cache = []
        self.last(self.frozen(context.x), cache)
        push = self.one_row(self.wide(cache[0] @ self.read.weight))
        if self.poisoned and torch.is_grad_enabled():  # a few chunks spoil their minibatch
            push = push * torch.where((100 * context.x).floor() % 29 == 20, torch.nan, 1.0)
        return super().forward(context, x, time) + 0.2 * push[:, None]


@dataclass
class LayeredConfig(PolicyConfig):
    poisoned: bool = False

    def load(self, spec, device):
        return Layered(self.poisoned).to(device)
