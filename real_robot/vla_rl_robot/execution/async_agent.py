"""An agent that infers its next plan while the present one is executed."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vla_rl.contracts import ActionSpec, InputError, Observation
from vla_rl.policy import Agent, Memory, Overlap
from vla_rl_robot.execution.anchors import path_for
from vla_rl_robot.execution.background import Background

_GRACE = 0.3  # of a period: how long a step waits for the answer that it has just asked for
_RECENT = 5  # latencies that are remembered

_Answer = Future[tuple[np.ndarray, float]]  # the actions [H, D], and the seconds that they took


@dataclass
class _Request:
    answer: _Answer
    step: int  # actions handed out before its observation
    start: np.ndarray = field(default_factory=lambda: np.empty(0))  # where its path starts; empty without one
    asked_s: float = math.inf  # inf: it has no deadline
    late: bool = False


@dataclass
class _Episode:
    memory: Memory  # the agent's own, since the caller's may not outlive a call
    step: int = 0  # actions handed out
    pending: _Request | None = None
    actions: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # the present plan
    planned_at: int = 0  # the step of its observation
    start: np.ndarray = field(default_factory=lambda: np.empty(0))
    steered: bool = False  # a person gave the last action

    @property
    def done(self) -> int:
        return self.step - self.planned_at

    @property
    def left(self) -> int:
        return max(len(self.actions) - self.done, 0)


class AsyncAgent(Agent):
    """Gives `agent`'s actions one at a time, to one robot that calls it every `period_s`.

    It never makes an action up: with none left, or with a request older than `deadline_s`, it waits. In the
    latter case it first tells `on_late`, on the caller's thread. `steered` says whether a person has taken over:
    when they let go, all that was planned is dropped, and the robot waits for a plan from what it sees then.

    If `patient`, each plan is awaited, so the actions are those of a simulator however long inference takes.
    """

    def __init__(
        self,
        agent: Agent,
        period_s: float,
        deadline_s: float,
        on_late: Callable[[str], None],
        anchor: str = "command",
        rtc: bool = False,
        background: Background | None = None,
        steered: Callable[[], bool] = lambda: False,
        action: ActionSpec | None = None,  # the robot's, where the agent converts its own to it
        patient: bool = False,
    ) -> None:
        super().__init__()
        if rtc and not agent.takes_overlaps:
            raise InputError(
                "robot.rtc=true needs a flow policy with two or more denoising steps, here or behind `vla-rl serve`, "
                f"and {agent.label} is none. Set robot.rtc=false."
            )
        self.agent, self.chunk = agent, 1
        for name in ("label", "conventions", "history", "caveats"):
            setattr(self, name, getattr(agent, name))
        self._period_s, self._deadline_s, self._on_late, self._rtc = period_s, deadline_s, on_late, rtc
        self._path = path_for(anchor, action or agent.conventions.action)
        self._background, self._steered = background or Background(), steered
        self._grace_s = math.inf if patient else _GRACE * period_s
        self._latencies: deque[float] = deque(maxlen=_RECENT)
        self._episode: Callable[[], _Episode | None] = lambda: None  # the latest, while it lasts

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        if len(memories) != 1:
            raise ValueError(f"AsyncAgent drives one robot, and was given a batch of {len(memories)}.")
        (memory,), steered = memories, self._steered()
        if self not in memory.kept:
            memory.kept[self] = _Episode(Memory(memory.rng))
        episode: _Episode = memory.kept[self]
        if episode.steered and not steered:  # every plan so far is for a scene that the person has changed
            episode = memory.kept[self] = _Episode(episode.memory)
        episode.steered, self._episode = steered, weakref.ref(episode)
        if steered and len(episode.actions):
            return self._stand_by(episode, observation)
        self._collect(episode, patience_s=0.0)
        if episode.pending is None and (episode.done >= self.agent.chunk or episode.left <= self._delay()):
            self._ask(episode, observation)
            self._collect(episode, self._grace_s)
        action = self._rest(episode, observation)[0]
        episode.step += 1
        return action[None, None].copy()

    def overdue(self) -> bool:
        """Whether a request has passed its deadline. The next `act` tells `on_late`."""
        episode = self._episode()
        if episode is None or (request := episode.pending) is None or request.answer.done():
            return False
        return self._background.now() >= request.asked_s + self._deadline_s

    def warm_up(self, observation: Observation) -> None:
        """Pay for first calls on the thread that will make the later ones: CUDA keeps its handles by thread."""
        memory = Memory(np.random.default_rng(0))
        actions = self._finish(self._submit(observation, memory, None))
        if self._rtc:
            self._finish(self._submit(observation, memory, Overlap(actions, 1)))

    def save(self, folder: Path) -> None:
        self.agent.save(folder)

    def _stand_by(self, episode: _Episode, observation: Observation) -> np.ndarray:
        """The policy's latest proposal, which is not executed. A person's motion never waits for a newer one."""
        if episode.pending is None:
            episode.pending = _Request(self._submit(observation, episode.memory, None, afresh=True), episode.step)
        if self._background.wait((request := episode.pending).answer, _GRACE * self._period_s):
            episode.actions, episode.planned_at, episode.pending = request.answer.result()[0], request.step, None
        action = episode.actions[min(episode.done, len(episode.actions) - 1)]
        episode.step += 1
        return action[None, None].copy()

    def _delay(self) -> int:
        """How many actions are handed out between a request and its answer, at the worst of the recent latencies."""
        latency_s = max(self._latencies, default=0.0)
        return 0 if latency_s <= self._grace_s else math.ceil(latency_s / self._period_s)

    def _rest(self, episode: _Episode, observation: Observation) -> np.ndarray:
        """What is left of the plan, from `observation` on."""
        if self._path is None or not episode.start.size:
            return episode.actions[episode.done :]
        return self._path.rest(episode.actions, episode.start, episode.done, observation)

    def _ask(self, episode: _Episode, observation: Observation) -> None:
        overlap = None
        if self._rtc and episode.left:
            overlap = Overlap(self._rest(episode, observation), min(self._delay(), episode.left))
        start = self._path.position(observation) if self._path else np.empty(0)
        asked_s = self._background.now()
        answer = self._submit(observation, episode.memory, overlap, afresh=not len(episode.actions))
        episode.pending = _Request(answer, episode.step, start, asked_s)

    def _submit(
        self, observation: Observation, memory: Memory, overlap: Overlap | None, afresh: bool = False
    ) -> _Answer:
        """`afresh`: without the actions that the agent has queued."""
        agent, now, remembered = self.agent, self._background.now, weakref.ref(memory)

        def infer() -> tuple[np.ndarray, float]:
            if (alive := remembered()) is None:  # its episode ended while an earlier request held the thread
                raise CancelledError
            for owner in [each for each in list(alive.kept) if afresh and each.queues_actions]:
                del alive.kept[owner]
            began = now()
            return agent.plan(observation, [alive], None if overlap is None else [overlap])[0], now() - began

        return self._background.submit(infer)

    def _finish(self, answer: _Answer) -> np.ndarray:
        self._background.wait(answer, None)
        return answer.result()[0]

    def _collect(self, episode: _Episode, patience_s: float) -> None:
        """Switch to the pending plan if it comes within `patience_s`, or if there is no going on without it."""
        if (request := episode.pending) is None:
            return
        until_late_s = max(request.asked_s + self._deadline_s - self._background.now(), 0.0)
        if episode.left and patience_s < until_late_s:
            if not self._background.wait(request.answer, patience_s):
                return
        elif not self._background.wait(request.answer, until_late_s):
            if not request.late:
                request.late = True
                self._on_late(f"{self.label} has not answered within {self._deadline_s:g} s")
            self._background.wait(request.answer, None)
        episode.pending = None
        episode.actions, latency_s = request.answer.result()
        episode.planned_at, episode.start = request.step, request.start
        if not request.late:  # an outage says nothing about the next request
            self._latencies.append(latency_s)
