"""The toy line and its policy, with the faults that an evaluation must survive."""

import os
import signal
from dataclasses import dataclass, replace

import torch

from tests.toy_sims import Line, LineConfig
from tests.toys import GaussianFlow, ToyConfig
from vla_rl.contracts import InputError

ARGUMENTS = (
    *("sim._target_=tests.cli.eval_toys.LinesConfig", "policy._target_=tests.cli.eval_toys.JumpyConfig"),
    *("device=cpu", "eval.episodes=10", "sim.slots=3"),
)
LOADED = []  # the suite of each spec that a policy was loaded for


@dataclass
class LinesConfig(LineConfig):
    """Any suite exists. One called "wide" has other actions, and any shift moves the goal out of reach."""

    goal: float = 1.5
    shift: str | None = None
    train_on_test_states: bool = False  # only says so

    def describe(self):
        spec = super().describe()
        action = replace(spec.action, size=3) if self.suite == "wide" else spec.action
        protocol = {"renderer": os.environ.get("TOY_RENDERER", "plain")}
        protocol |= {"train_states": "official test states"} if self.train_on_test_states else {}
        return replace(spec, action=action, protocol=protocol)

    def make_world(self):
        return LineConfig(goal=100.0 if self.shift else self.goal).make_world()


class Jumpy(GaussianFlow):
    """Its actions depend on the size of the batch and on their row, as rounding does, but by far more."""

    jump, calls = 0.0, 0

    def to_env(self, actions, context):
        self.calls += 1
        if str(self.calls) == os.environ.get("TOY_KILLED_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        if str(self.calls) == os.environ.get("TOY_INTERRUPTED_AT"):
            raise KeyboardInterrupt
        rows = torch.arange(len(actions))[:, None, None]
        return actions[..., :2] + self.jump * torch.sin(2 * rows + 5 * len(actions))


@dataclass
class JumpyConfig(ToyConfig):
    jump: float = 0.0
    only: str | None = None  # the suites that it has statistics for, one at a time

    def load(self, spec, device):
        if self.only is not None and spec.suite not in self.only.split():
            raise InputError(f"No statistics for {spec.suite}.")
        LOADED.append(spec.suite)
        policy = Jumpy(float(self.path or self.mean))
        policy.jump = self.jump
        return policy


class PaidLine(Line):
    def reward(self):
        return 0.5 if self.config.paid else None


@dataclass
class PaidLineConfig(LineConfig):
    """It computes rewards only when it is asked to."""

    paid: bool = False

    def with_rewards(self):
        return replace(self, paid=True)

    def make_world(self):
        return PaidLine(self)
