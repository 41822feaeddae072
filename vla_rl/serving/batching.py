"""The one thread that runs the policy, on whatever has arrived while it was busy."""

import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl.contracts import Observation, RunError
from vla_rl.policy import Agent, Memory


@dataclass(frozen=True)
class Request:
    observation: Observation  # a batch of one
    memory: Memory
    answer: Future[dict[str, Any]] = field(default_factory=Future)


class Batcher:
    def __init__(self, agent: Agent, largest: int) -> None:
        self._agent, self._largest = agent, largest
        self._waiting: queue.SimpleQueue[Request | None] = queue.SimpleQueue()

    def submit(self, request: Request) -> None:
        self._waiting.put(request)

    def stop(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        """Until `stop`. It never waits for a batch to fill, so a lone client pays nothing for batching."""
        while True:
            batch = [self._waiting.get()]
            while len(batch) < self._largest and not self._waiting.empty():
                batch.append(self._waiting.get())
            if requests := [each for each in batch if each is not None]:
                self._answer(requests)
            if len(requests) < len(batch):
                return

    def _answer(self, requests: Sequence[Request]) -> None:
        began, undoing = time.perf_counter(), [_undoer(each.memory) for each in requests]
        try:
            observation = Observation.concat([each.observation for each in requests])
            chunks = self._agent.act(observation, [each.memory for each in requests])
        except Exception as error:  # whatever one observation causes must not reach the others
            if len(requests) == 1:
                requests[0].answer.set_exception(error)
                return
            for each, undo in zip(requests, undoing, strict=True):
                undo()
                self._answer([each])
            return
        timing = {"infer_ms": 1000 * (time.perf_counter() - began), "batch": len(requests)}
        for each, chunk in zip(requests, chunks, strict=True):
            if np.isfinite(chunk).all():
                each.answer.set_result({"actions": chunk.clip(-1, 1).astype(np.float32), "server_timing": timing})
            else:
                each.answer.set_exception(RunError("The policy produced a non-finite action."))


def _undoer(memory: Memory) -> Callable[[], None]:
    """What puts `memory` back as it is now."""
    noise = memory.rng.bit_generator.state
    kept = {
        agent: each.copy() if isinstance(each, list | deque | dict) else each for agent, each in memory.kept.items()
    }

    def undo() -> None:
        memory.rng.bit_generator.state = noise
        memory.kept.clear()
        memory.kept.update(kept)

    return undo
