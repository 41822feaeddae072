"""Answering the requests that are waiting with one call of the policy."""

import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from vla_rl.contracts import Observation, RunError
from vla_rl.policy import Agent, Memory, Overlap


@dataclass(frozen=True)
class Answer:
    actions: np.ndarray  # [N, D], finite
    infer_ms: float
    batch: int  # requests that were answered together


@dataclass(frozen=True)
class Request:
    observation: Observation  # a batch of one
    memory: Memory
    plans: bool = False  # whether it wants every predicted action, and not only a chunk
    overlap: Overlap | None = None
    length: int | None = None  # actions to return in place of a chunk, as far as the policy predicts them
    is_probe: bool = False  # the server's own health check
    answer: Future[Answer] = field(default_factory=Future)


class Batcher:
    """Runs `agent` on batches of at most `largest` requests. `check` sees clients' observations before it does."""

    def __init__(self, agent: Agent, largest: int, check: Callable[[Observation], None] | None = None) -> None:
        self._agent, self._largest, self._check = agent, largest, check
        self._waiting: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self.busy_since: float | None = None  # when the present call of the policy began, by `time.monotonic`
        self.failed = False  # whether the last request failed

    def submit(self, request: Request) -> None:
        self._waiting.put(request)

    def stop(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        """Answer requests until `stop`. It never waits for a batch to fill, so a lone client is not delayed."""
        while self._answer_waiting():
            pass

    def _answer_waiting(self) -> bool:
        """Answer the waiting requests, grouped by frame size. Return False after `stop`."""
        batch = [self._waiting.get()]
        while len(batch) < self._largest and not self._waiting.empty():
            batch.append(self._waiting.get())
        by_size = defaultdict(list)
        for each in batch:
            if each is not None and each.answer.set_running_or_notify_cancel():
                by_size[tuple(frames.shape for frames in each.observation.images.values())].append(each)
        for requests in by_size.values():
            self.busy_since = time.monotonic()
            self._answer(requests)
        self.busy_since = None
        return all(each is not None for each in batch)

    def _answer(self, requests: Sequence[Request]) -> None:
        """If the batch raises, restore each memory and try the requests one by one."""
        began, restores = time.perf_counter(), [_snapshot(each.memory) for each in requests]
        try:
            chunks = self._infer(requests)
        except Exception as error:  # whatever one observation causes must not reach the others
            if len(requests) == 1:
                self.failed = True
                requests[0].answer.set_exception(error)
                return
            for each, restore in zip(requests, restores, strict=True):
                restore()
                self._answer([each])
            return
        infer_ms = 1000 * (time.perf_counter() - began)
        for each, chunk in zip(requests, chunks, strict=True):
            self.failed = not np.isfinite(chunk).all()
            if self.failed:
                each.answer.set_exception(RunError("The policy produced a non-finite action."))
            else:
                each.answer.set_result(Answer(chunk, infer_ms, len(requests)))

    def _infer(self, requests: Sequence[Request]) -> list[np.ndarray]:
        observation = Observation.concat([each.observation for each in requests])
        memories = [each.memory for each in requests]
        if self._check is not None and not any(each.is_probe for each in requests):
            self._check(observation)
        if any(each.plans or each.overlap or each.length for each in requests):
            plans = self._agent.plan(observation, memories, [each.overlap for each in requests])
        else:
            plans = self._agent.act(observation, memories)
        return [self._trim(each, plan) for each, plan in zip(requests, np.asarray(plans, np.float32), strict=True)]

    def _trim(self, request: Request, plan: np.ndarray) -> np.ndarray:
        if request.length is None:
            return plan if request.plans else plan[: self._agent.chunk]
        kept = request.memory.kept
        while len(plan) < request.length and any(agent.queues_actions and queued for agent, queued in kept.items()):
            plan = np.concatenate([plan, self._agent.act(request.observation, [request.memory])[0]])
        return plan[: request.length]


def _snapshot(memory: Memory) -> Callable[[], None]:
    """Return a function that restores `memory` to its present state."""
    noise = memory.rng.bit_generator.state
    kept = {
        agent: each.copy() if isinstance(each, list | deque | dict) else each for agent, each in memory.kept.items()
    }

    def restore() -> None:
        memory.rng.bit_generator.state = noise
        memory.kept.clear()
        memory.kept.update(kept)

    return restore
