"""Worlds, policies and episodes for the off-policy tests."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tests.toy_sims import ACTION
from tests.toys import GaussianFlow, ToyConfig
from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import EncodedObservation
from vla_rl.algorithms.off_policy.replay import Experience, Replay
from vla_rl.contracts import Conventions, EnvSpec, Task, World, WorldConfig
from vla_rl.policy import Agent, PolicyConfig
from vla_rl.sampling import FlowSDEConfig
from vla_rl.storage import read_json, read_tensors, write_json

LINE = "sim._target_=tests.toy_sims.LineConfig"
DARTS = "sim._target_=tests.off_policy.toys.DartsConfig"
FLOW = "policy._target_=tests.off_policy.toys.SavedFlowConfig"
COUNTING = "policy._target_=tests.off_policy.toys.CountingConfig"
# A residual whose actor explores and learns from the first episode on.
UNGUARDED = {"base_episodes": 0, "critic_skill": None}


class Darts(World):
    """One throw at a dot, whose place only the camera shows. Guessing hits about one time in four."""

    def reset(self, episode):
        self.column = np.random.default_rng(episode.start_seed).integers(2, 14)

    def act(self, action):
        return abs(action[0] - self.expert_action(0)[0]) < 0.2

    def observe(self):
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[7:9, self.column - 1 : self.column + 1] = 255
        return {"scene": frame}, {"x": np.zeros(1, np.float32)}

    def expert_action(self, imperfection):
        return np.array([(self.column - 7.5) / 8, 0.0], np.float32)


@dataclass
class DartsConfig(WorldConfig):
    suite: str = "darts"
    workers: int | None = 0
    slots: int = 32

    def describe(self):
        tasks = self.choose_tasks([Task(0, "throw", "hit the dot", 1)])
        return EnvSpec("darts", self.suite, tasks, {"scene": (16, 16)}, {"x": 1}, ACTION)

    def make_world(self):
        return Darts()


@dataclass
class SavedFlowConfig(ToyConfig):
    """Reads back what `save` wrote, and not its own `mean`."""

    def load(self, spec, device):
        policy = GaussianFlow(self.mean)
        if self.path is not None:
            policy.load_state_dict(read_tensors(Path(self.path, "toy.safetensors")))
        return policy


class Counting(Agent):
    """A black box with chunks of four. Its second coordinate tells the chunk's number and the place in it."""

    label, chunk, conventions = "counting", 4, Conventions(ACTION, {}, ("x",))

    def __init__(self, speed):
        super().__init__()
        self.speed, self.asked = speed, 0

    def act(self, observation, memories):
        self.asked += len(memories)
        for each in memories:
            each.kept[self] = each.kept.get(self, -1) + 1
        return np.array([[[self.speed, each.kept[self] / 10 + n / 100] for n in range(4)] for each in memories], "f")

    def save(self, folder):
        write_json(folder / "speed.json", {"speed": self.speed})


@dataclass
class CountingConfig(PolicyConfig):
    speed: float = 0.35

    def load(self, spec, device):
        return Counting(self.speed if self.path is None else read_json(Path(self.path, "speed.json"))["speed"])


def start(config, spec, folder, policy=None, data=None, sampler=None, **others):
    setup = Setup(spec, policy or ToyConfig(), sampler or FlowSDEConfig(), data, 0, torch.device("cpu"), folder)
    return config.start(replace(setup, **others))


def interrupt_after(episodes, monkeypatch):
    """Press Ctrl-C once so many episodes are in replay. Returns the list that gets each one's number."""
    store, stored = Replay.store, []

    def store_until_interrupted(self, number, episode):
        store(self, number, episode)
        stored.append(number)
        if len(stored) == episodes:
            raise KeyboardInterrupt

    monkeypatch.setattr(Replay, "store", store_until_interrupted)
    return stored


def numbered_episode(number, steps, success=False, terminated=False, intervened=()):
    """Every observation shows its episode's number and its time, in the vector and in the frame."""
    vector = torch.tensor([[number, time] for time in range(steps + 1)], dtype=torch.float32)
    frames = torch.zeros((steps + 1, 2, 8, 8, 3), dtype=torch.uint8)
    frames[:, 0], frames[:, 1] = number, torch.arange(steps + 1)[:, None, None, None]
    choices, flags = vector[:-1] + 0.5, torch.tensor([time in intervened for time in range(steps)])
    seen = EncodedObservation(vector, frames, -vector)
    return Experience(seen, choices, choices[:, None].clone(), flags, steps, success, success or terminated)
