"""Starting a command's ranks. With several, rank 0 runs the loop and broadcasts each call to the others."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from vla_rl.algorithms.base import Algorithm
from vla_rl.contracts import InputError, RunError
from vla_rl.distributed.config import RuntimeConfig, launched
from vla_rl.distributed.device import choose_device
from vla_rl.distributed.group import LearnerGroup, RankLost, join_group, take_own_gpu
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.runs.folder import Summary
from vla_rl.stop import Stop
from vla_rl.training.backend import RolloutBackend
from vla_rl.training.loop import Iteration, LearnerRank

T = TypeVar("T")


def own_rank() -> int:
    """Return this process's rank under torchrun, and else 0."""
    return int(os.environ["RANK"]) if launched() > 1 else 0


def own_device(name: str) -> torch.device:
    """Return the device that `name` means for this rank. Under torchrun each has a GPU of its own."""
    if launched() > 1:
        take_own_gpu(name)
    return choose_device(name)


def local_ranks(runtime: RuntimeConfig, device: torch.device) -> AbstractContextManager[LearnerGroup]:
    """Return a context that gives the group of the processes that torchrun started, or of this one alone."""
    return join_group(runtime, device, own_rank(), launched())


def run_on_ranks(
    algorithm: Algorithm,
    ranks: LearnerGroup,
    stop: Stop,
    backend: RolloutBackend | None,
    lead: Callable[[LearnerRank], Summary],
) -> Summary:
    """Call `lead` on rank 0, while the other ranks repeat its learner's calls. All return or raise as it does."""
    if ranks.size == 1:
        return lead(LearnerRank(algorithm, ranks, stop, backend))
    if ranks.rank > 0:
        return _follow(LearnerRank(algorithm, ranks, stop, backend), stop)
    learner = LeadRank(algorithm, ranks, stop, backend)
    try:
        summary = lead(learner)
    except (InputError, RunError, KeyboardInterrupt) as error:
        learner.dismiss(error)
        raise
    learner.dismiss(summary)
    return summary


class LeadRank(LearnerRank):
    """Rank 0 of several. It broadcasts each call before it makes it."""

    _busy = False  # whether the others are within a call, and so would not hear another

    def iterate(self, iteration: int, on_finish: OnFinish = noop) -> Iteration:
        return self._on_all(LearnerRank.iterate, iteration, on_finish=on_finish)

    def evaluate(self, request: EvalRequest, on_finish: OnFinish = noop) -> list[Outcome]:
        return self._on_all(LearnerRank.evaluate, request, on_finish=on_finish)

    def base_hash(self) -> str:
        return self._on_all(LearnerRank.base_hash)

    def require_shared(self, file: Path) -> None:
        self._on_all(LearnerRank.require_shared, file)

    def save(self, folder: Path) -> None:
        self._on_all(LearnerRank.save, folder)

    def load_state(self, folder: Path) -> None:
        self._on_all(LearnerRank.load_state, folder)

    def load_weights(self, folder: Path) -> None:
        self._on_all(LearnerRank.load_weights, folder)

    def dismiss(self, ending: Summary | BaseException) -> None:
        """Have the others return or raise `ending`. If they cannot be told, they find this rank gone."""
        if not self._busy:
            with suppress(RankLost):
                self.ranks.broadcast(ending)

    def _on_all(self, method: Callable[..., T], *arguments: Any, **only_here: Any) -> T:
        self._busy = True
        self.ranks.broadcast((method, arguments))
        result = method(self, *arguments, **only_here)
        self._busy = False
        return result


def _follow(learner: LearnerRank, stop: Stop) -> Summary:
    stop.waits = True  # rank 0 decides when a signal ends the run
    while isinstance(message := learner.ranks.broadcast(None), tuple):
        method, arguments = message
        method(learner, *arguments)
    if isinstance(message, BaseException):
        raise message
    return message
