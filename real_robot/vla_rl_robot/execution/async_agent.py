"""Asynchronous inference: an agent that computes its next plan on a thread while the present one is executed."""

from __future__ import annotations

import math
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from vla_rl.contracts import ActionSpec, InputError, Observation
from vla_rl.policy import Agent, Memory, Overlap

_GRACE = 0.3  # of a period: how long a step waits for the answer that it has just asked for
_RECENT_LATENCIES = 5  # latencies that are remembered

_Answer = Future[tuple[np.ndarray, float]]  # the actions [H, D], and the seconds that they took

Result = TypeVar("Result")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]

_JOIN_S = 1.0


class AsyncAgent(Agent):
    """Hands out `agent`'s actions one at a time, to one robot that calls it every `period_s`.

    It never makes an action up. It waits if no action is left, or if a request is older than `deadline_s`.

    Args:
        on_late: called with a reason, on the caller's thread, when a request passes its deadline.
        anchor, rtc: as `robot.anchor` and `robot.rtc`.
        steered: says whether a person has taken over. When they let go, the policy plans anew.
        action: the robot's actions, if the agent converts its own to them.
        synchronous: wait for each plan, so that the actions equal a simulator's however long inference takes.
    """

    def __init__(
        self,
        agent: Agent,
        period_s: float,
        deadline_s: float,
        on_late: Callable[[str], None],
        anchor: str = "command",
        rtc: bool = False,
        background: InferenceThread | None = None,
        steered: Callable[[], bool] = lambda: False,
        action: ActionSpec | None = None,
        synchronous: bool = False,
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
        self._path = _anchored_path(anchor, action or agent.conventions.action)
        self._background, self._steered = background or InferenceThread(), steered
        self._grace_s = math.inf if synchronous else _GRACE * period_s
        self._latencies: deque[float] = deque(maxlen=_RECENT_LATENCIES)
        self._episode: Callable[[], _Episode | None] = lambda: None  # the latest, while it lasts

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        if len(memories) != 1:
            raise ValueError(f"AsyncAgent drives one robot, and was given a batch of {len(memories)}.")
        memory, steered = memories[0], self._steered()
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
        """Return whether a request has passed its deadline. The next `act` then calls `on_late`."""
        episode = self._episode()
        if episode is None or (request := episode.pending) is None or request.answer.done():
            return False
        return self._background.now() >= request.asked_s + self._deadline_s

    def warm_up(self, observation: Observation) -> None:
        """Make the slow first calls on the thread that will make the later ones, since CUDA's handles are by thread."""
        memory = Memory(np.random.default_rng(0))
        actions = self._finish(self._submit(observation, memory, None))
        if self._rtc:
            self._finish(self._submit(observation, memory, Overlap(actions, 1)))

    def save(self, folder: Path) -> None:
        self.agent.save(folder)

    def _stand_by(self, episode: _Episode, observation: Observation) -> np.ndarray:
        """Return the policy's latest proposal during a takeover. A person's motion never waits for a newer one."""
        if episode.pending is None:
            episode.pending = _Request(self._submit(observation, episode.memory, None, replan=True), episode.step)
        if self._background.wait((request := episode.pending).answer, _GRACE * self._period_s):
            episode.actions, episode.planned_at, episode.pending = request.answer.result()[0], request.step, None
        action = episode.actions[min(episode.done, len(episode.actions) - 1)]
        episode.step += 1
        return action[None, None].copy()

    def _delay(self) -> int:
        """Return how many actions are handed out during a request, at the worst of the recent latencies."""
        latency_s = max(self._latencies, default=0.0)
        return 0 if latency_s <= self._grace_s else math.ceil(latency_s / self._period_s)

    def _rest(self, episode: _Episode, observation: Observation) -> np.ndarray:
        """Return what is left of the plan, starting from `observation`."""
        if self._path is None or not episode.start.size:
            return episode.actions[episode.done :]
        return self._path.rest(episode.actions, episode.start, episode.done, observation)

    def _ask(self, episode: _Episode, observation: Observation) -> None:
        overlap = None
        if self._rtc and episode.left:
            overlap = Overlap(self._rest(episode, observation), min(self._delay(), episode.left))
        start = self._path.position(observation) if self._path else np.empty(0)
        asked_s = self._background.now()
        answer = self._submit(observation, episode.memory, overlap, replan=not len(episode.actions))
        episode.pending = _Request(answer, episode.step, start, asked_s)

    def _submit(
        self, observation: Observation, memory: Memory, overlap: Overlap | None, replan: bool = False
    ) -> _Answer:
        """Start inference. With `replan`, first drop the actions that the agent has queued."""
        agent, now, remembered = self.agent, self._background.now, weakref.ref(memory)

        def infer() -> tuple[np.ndarray, float]:
            if (alive := remembered()) is None:  # its episode ended while an earlier request held the thread
                raise CancelledError
            for owner in [each for each in list(alive.kept) if replan and each.queues_actions]:
                del alive.kept[owner]
            began = now()
            return agent.plan(observation, [alive], None if overlap is None else [overlap])[0], now() - began

        return self._background.submit(infer)

    def _finish(self, answer: _Answer) -> np.ndarray:
        self._background.wait(answer, None)
        return answer.result()[0]

    def _collect(self, episode: _Episode, patience_s: float) -> None:
        """Switch to the pending plan if it comes within `patience_s`. Wait longer if no action is left without it."""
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


@dataclass(frozen=True)
class _AnchoredPath:
    """For `robot.anchor=chunk`: reads a plan's deltas as a path from the observation that produced the plan."""

    field: str  # of the state
    size: int  # the leading coordinates of an action that move it
    unit: float  # metres or radians

    def position(self, observation: Observation) -> np.ndarray:
        """Return the observed position `[size]`, in units of an action."""
        if self.field not in observation.state:
            raise InputError(f"robot.anchor=chunk needs the state field '{self.field}'. Leave it out.")
        return observation.state[self.field][0, : self.size].astype(np.float64) / self.unit

    def rest(self, actions: np.ndarray, start: np.ndarray, done: int, observation: Observation) -> np.ndarray:
        """Return `actions[done:]`, with the first one leading from `observation` back onto the path from `start`."""
        # A robot clips each delta, so the path is that of the clipped ones.
        point = start + actions[: done + 1, : self.size].clip(-1, 1).sum(axis=0, dtype=np.float64)
        rest = actions[done:].copy()
        rest[0, : self.size] = (point - self.position(observation)).clip(-1, 1)
        return rest


class InferenceThread:
    """Runs jobs in turn on one daemon thread. A `ThreadPoolExecutor` would wait at exit for a frozen server."""

    def __init__(self) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        thread = threading.Thread(target=_work, args=(self._jobs,), name="policy", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._jobs, thread)

    def submit(self, job: Callable[[], Result]) -> futures.Future[Result]:
        answer: futures.Future[Result] = futures.Future()
        self._jobs.put((job, answer))
        return answer

    def wait(self, answer: futures.Future[Any], seconds: float | None) -> bool:
        """Return whether `answer` has come within `seconds`. None is no limit."""
        return bool(futures.wait([answer], seconds).done)

    def now(self) -> float:
        return time.monotonic()


class InlineInference(InferenceThread):
    """Runs each job at once, for a simulated clock on which inference takes no time."""

    def __init__(self) -> None:
        pass

    def submit(self, job: Callable[[], Result]) -> futures.Future[Result]:
        answer: futures.Future[Result] = futures.Future()
        answer.set_result(job())
        return answer

    def now(self) -> float:
        return 0.0


def _anchored_path(anchor: str, action: ActionSpec) -> _AnchoredPath | None:
    """Return None unless deltas start from their chunk's observation."""
    if anchor != "chunk":
        return None
    arm = action.layout[0]
    if arm.mode == "delta" and arm.unit and (arm.kind == "joints" or (arm.kind, arm.frame) == ("position", "base")):
        return _AnchoredPath("joint_pos" if arm.kind == "joints" else "eef_pos", arm.size, arm.unit)
    raise InputError(
        "robot.anchor=chunk needs deltas of the joints or in the base's frame, and the policy's actions have "
        f"mode={action.mode}, space={action.space} and frame={action.frame}. Leave it out."
    )


def _work(jobs: _Jobs) -> None:
    while item := jobs.get():
        _run(*item)
        del item  # it would keep an ended episode alive, and with it a connection to a server


def _run(job: Callable[[], Result], answer: futures.Future[Result]) -> None:
    try:
        answer.set_result(job())
    except BaseException as error:  # whoever waits must hear of it
        answer.set_exception(error)


def _stop(jobs: _Jobs, thread: threading.Thread) -> None:
    """Let the thread finish. A daemon thread that is inside torch while Python shuts down aborts the process."""
    jobs.put(None)
    if thread is not threading.current_thread():
        thread.join(_JOIN_S)
