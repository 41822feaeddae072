"""The toy line with a reward of its own, and reward models for it."""

from dataclasses import dataclass

import numpy as np

from tests.toy_sims import Line, LineConfig, Lines, LinesConfig
from vla_rl.contracts import Verdict
from vla_rl.rewards import RewardModel, RewardModelConfig

PAID = "sim._target_=tests.rewards.dense.PaidLineConfig"
DISTANCE = "reward._target_=tests.rewards.dense.DistanceConfig"


class PaidLine(Line):
    def act(self, action):
        verdict = super().act(action)
        return Verdict.DIVERGED if self.config.diverges and verdict is Verdict.FAILURE else verdict

    def observe(self):
        frames, state = super().observe()
        return frames, {"x": np.array([np.nan])} if self.config.diverges and self.x < self.config.cliff else state

    def reward(self):
        return self.config.scale * self.x + self.config.wage

    def expert_action(self, imperfection):
        return np.array([1.0, 0.0], np.float32)


@dataclass
class PaidLineConfig(LineConfig):
    scale: float = 1.0
    wage: float = 0.0
    diverges: bool = False  # beyond the cliff

    def make_world(self):
        return PaidLine(self)


class PaidLines(Lines):
    def rewards(self):
        return np.array([line.x for line in self.lines])


@dataclass
class PaidLinesConfig(LinesConfig):
    def make_batch(self, size):
        return PaidLines(self, size)


class Distance(RewardModel):
    def progress(self, observation):
        return observation.state["x"][:, 0]


@dataclass
class DistanceConfig(RewardModelConfig):
    def load_model(self, spec, device):
        return Distance()


class RoundTrip(RewardModel):
    """Its progress is 0 at the start and at the step limit, so every return is 0."""

    def progress(self, observation):
        return 100 * observation.state["x"][:, 0].astype(float) * (observation.images["scene"][:, 0, 0, 0] % 6 != 0)


@dataclass
class RoundTripConfig(RewardModelConfig):
    def load_model(self, spec, device):
        return RoundTrip()
