"""Lines whose starts or physics are not what they should be."""

from dataclasses import dataclass

import numpy as np

from tests.toy_sims import Line, LineConfig
from vla_rl.contracts import Verdict

FLAWED = ("sim._target_=tests.evaluation.worlds.FlawedConfig", "policy._target_=tests.toys.ToyConfig", "device=cpu")


class Flawed(Line):
    def __init__(self, config):
        super().__init__(config)
        self.rng = np.random.default_rng(0)

    def reset(self, episode):
        super().reset(episode)
        self.index = episode.index
        if self.config.starts is not None:
            self.x = 0.1 * (episode.start_seed % self.config.starts) / self.config.starts
        if self.config.flaw == "ignores its seed":
            self.x = self.rng.uniform(-0.1, 0.1)
        if self.config.flaw == "one test start" and episode.split == "test":
            self.x = 0.0

    def act(self, action):
        return Verdict.DIVERGED if self.config.flaw == "diverges" and self.index < 2 else super().act(action)


@dataclass
class FlawedConfig(LineConfig):
    starts: "int | None" = None
    flaw: "str | None" = None

    def make_world(self):
        return Flawed(self)
