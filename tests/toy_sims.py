"""Simulators whose right answers can be worked out by hand, and that fail on request. They run on Python 3.8."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import ActionSpec, EnvSpec, Task, Verdict, World, WorldBatch, WorldBatchConfig, WorldConfig

ACTION = ActionSpec(size=2)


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
        return Verdict.FAILURE if self.x < self.config.cliff else self.x > self.config.goal

    def observe(self):
        frame = np.full((4, 6, 3), self.count, np.uint8)
        frame = {"float": frame / 255, "grey": frame[..., :1]}.get(self.config.fault, frame)
        return {"scene": frame}, {} if self.config.fault == "stateless" else {"x": np.array([self.x])}


@dataclass
class LineConfig(WorldConfig):
    suite: str = "line"
    workers: int | None = 0
    goal: float = 2.5
    cliff: float = -100.0
    fault: str | None = None
    instruction: str = "go right"

    def describe(self):
        tasks = [Task(0, "right", self.instruction, 6, test_states=500), Task(1, "again", "go on", 6)]
        protocol = {"python": sys.executable, "numpy": np.__version__} if self.fault == "tell" else {}
        return EnvSpec("line", self.suite, self.choose_tasks(tasks), {"scene": (4, 6)}, {"x": 1}, ACTION, protocol)

    def make_world(self):
        return Line(self)


class Lines(WorldBatch):
    """As on a GPU: every line moves at every step, ended or not, and frames may be tensors."""

    def __init__(self, config, size):
        self.config, self.lines = config, [Line(config) for _ in range(size)]
        for line in self.lines:
            line.x, line.count = 0.0, 0

    def reset(self, slots, episodes):
        for slot, episode in zip(slots, episodes):
            self.lines[slot].reset(episode)

    def act(self, actions, running):
        return np.array([line.act(action) for line, action in zip(self.lines, actions)], np.int64)

    def observe(self, slots):
        seen = [self.lines[slot].observe() for slot in slots]
        frames = np.stack([images["scene"] for images, _ in seen])
        if self.config.tensors:
            import torch

            frames = torch.from_numpy(frames)
        return {"scene": frames}, {"x": np.stack([state["x"] for _, state in seen])}


@dataclass
class LinesConfig(WorldBatchConfig, LineConfig):
    tensors: bool = False
    together: bool = True

    def batched(self):
        return self.together

    def make_batch(self, size):
        if self.fault == "start":
            import a_missing_driver  # noqa: F401
        return Lines(self, size)
