"""A simulated clock, and an agent whose actions say where they came from."""

import math
from concurrent.futures import Future

import numpy as np

from vla_rl.contracts import ActionSpec, Conventions, Observation
from vla_rl.policy import Agent, Memory
from vla_rl_robot.execution.async_agent import AsyncAgent

PERIOD = 0.1


class Simulated:
    """Stands in for `Background`. Job n takes `latencies[n]`, the last of which repeats."""

    def __init__(self, *latencies):
        self.time, self._latencies, self._free, self._running = 0.0, list(latencies), 0.0, []
        self._readings = []

    def now(self):
        return self._readings.pop(0) if self._readings else self.time

    def submit(self, job):
        began = max(self.time, self._free)
        self._free = began + (self._latencies.pop(0) if len(self._latencies) > 1 else self._latencies[0])
        self._running.append((began, self._free, job, answer := Future()))
        return answer

    def wait(self, answer, seconds):
        end = next((end for _, end, _, each in self._running if each is answer), self.time)
        self.advance(min(end, self.time + (math.inf if seconds is None else seconds)))
        return answer.done()

    def advance(self, time):
        self.time = max(self.time, time)
        while self._running and self._running[0][1] <= self.time:
            began, end, job, answer = self._running.pop(0)
            self._readings = [began, end]
            try:
                answer.set_result(job())
            except Exception as error:
                answer.set_exception(error)
            self._readings = []


class Numbered(Agent):
    """Action k of the plan for the observation of step s is (s, s + k), unless `actions` are given."""

    label, takes_overlaps = "numbered", True

    def __init__(self, chunk=2, horizon=4, action=None, actions=None, before=lambda step: None):
        super().__init__()
        self.chunk, self.horizon, self.actions, self.before = chunk, horizon, actions, before
        self.conventions = Conventions(action or ActionSpec(size=2), {}, ())
        self.asked, self.overlaps = [], []

    def act(self, observation, memories):
        return self.plan(observation, memories)[:, : self.chunk]

    def plan(self, observation, memories, overlaps=None):
        self.before(step := int(observation.state["step"][0, 0]))
        self.asked.append(step)
        self.overlaps.append(overlaps and overlaps[0])
        return np.array([self.actions or [(step, step + k) for k in range(self.horizon)]], np.float32)

    def save(self, folder):
        (folder / "numbered").touch()


def seen(step, **state):
    return Observation(
        {}, {name: np.array([values], float) for name, values in (state | {"step": [step]}).items()}, ("",)
    )


def episode(seed=0):
    return [Memory(np.random.default_rng(seed))]


class Rig:
    """A robot that asks once per period, counted from its first action, and never earlier than the last answer."""

    def __init__(self, agent, *latencies, deadline_s=5.0, **settings):
        self.clock, self.late, self.waits = Simulated(*latencies), [], []
        self.ahead = AsyncAgent(agent, PERIOD, deadline_s, self._on_late, background=self.clock, **settings)

    def _on_late(self, reason):
        self.late.append((self.clock.time, reason))

    def play(self, steps, observe=seen):
        memories, actions, tick = episode(), [], None
        for step in range(steps):
            began = self.clock.time
            actions.append(self.ahead.act(observe(step), memories)[0, 0])
            self.waits.append(self.clock.time - began)
            tick = self.clock.time if tick is None or self.waits[-1] > PERIOD else tick
            self.clock.advance(tick := tick + PERIOD)
        return np.array(actions)
