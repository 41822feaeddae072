"""The one training loop, for PPO, GRPO, the off-policy algorithms, `sft` and the success classifier.

A `LearnerRank` holds the algorithm and what it plays in. A `Monitor` holds all that a command does between iterations.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vla_rl.algorithms.base import Algorithm, Collected, flatten_state, unflatten_state
from vla_rl.contracts import Env, InputError, RunError
from vla_rl.distributed.group import LearnerGroup
from vla_rl.distributed.shards import read_rows, write_rows
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.runs.hashes import hash_policy
from vla_rl.stop import Stop
from vla_rl.storage import check_tensors, damaged, read_tensors, write_tensors
from vla_rl.training.backend import EnvStats, RolloutBackend

STATE, WEIGHTS = "algorithm.safetensors", "weights.safetensors"


def run_loop(learner: "LearnerRank", monitor: "Monitor", stop: Stop) -> None:
    """Iterate until `monitor` has had enough. When asked to stop, save a checkpoint and raise `KeyboardInterrupt`."""
    while not monitor.finished():
        with monitor.counting_episodes() as on_finish:
            result = learner.iterate(monitor.done, on_finish)
        if monitor.record(result) or stop.asked:
            monitor.checkpoint()
            stop.release()
        monitor.show_progress()


@dataclass(frozen=True)
class Iteration:
    outcomes: Sequence[Outcome]  # empty if it played no episode
    metrics: dict[str, float]
    seconds: dict[str, float]  # by phase
    env_stats: EnvStats | None = None


def run_iteration(algorithm: Algorithm, env: Env | None, iteration: int, on_finish: OnFinish = noop) -> Iteration:
    """Collect, unless there is no `env`, and then update."""
    started = time.perf_counter()
    collected = Collected() if env is None else algorithm.collect(env, iteration, on_finish)
    played = time.perf_counter()
    metrics = algorithm.update(collected.data, iteration)
    seconds = {
        "simulate": played - started - collected.inference_s,
        "infer": collected.inference_s,
        "update": time.perf_counter() - played,
    }
    return Iteration(collected.outcomes, _as_numbers(collected.metrics) | _as_numbers(metrics), seconds)


class Monitor(ABC):
    """Logs, validates and saves, on rank 0."""

    @property
    @abstractmethod
    def done(self) -> int:
        """How many iterations are done."""

    @abstractmethod
    def finished(self) -> bool: ...

    def counting_episodes(self) -> AbstractContextManager[OnFinish]:
        """Return a context around one iteration, which gives the function to call as each episode ends."""
        return nullcontext(noop)

    @abstractmethod
    def record(self, result: Iteration) -> bool:
        """Count and log an iteration. Returns whether a checkpoint is due."""

    @abstractmethod
    def checkpoint(self) -> None: ...

    @abstractmethod
    def show_progress(self) -> None:
        """Tell the user how the run goes, or raise `RunError` if it cannot usefully go on."""


class LearnerRank:
    """One rank's algorithm, and the `backend` that plays its episodes if it has any.

    All ranks must make the same calls, but for `verify`. With one rank that needs nothing more; see `LeadRank`.
    """

    def __init__(
        self, algorithm: Algorithm, ranks: LearnerGroup, stop: Stop, backend: RolloutBackend | None = None
    ) -> None:
        self.algorithm, self.ranks, self._stop, self._backend = algorithm, ranks, stop, backend
        self._shards = 0  # the files among which the algorithm's `sharded_part` is divided
        if algorithm.sharded_part is not None:
            self._shards = ranks.size if ranks.sharded else 1

    def iterate(self, iteration: int, on_finish: OnFinish = noop) -> Iteration:
        backend, stop = self._backend, self._stop
        result = run_iteration(self.algorithm, backend.env_of(iteration) if backend else None, iteration, on_finish)
        stop.waits = backend is None or backend.robot is None  # there is work to save now, but an arm stops at once
        asked, stats = zip(*self.ranks.all_gather((stop.asked, backend.take_stats() if backend else None)), strict=True)
        if any(asked):
            stop.ask()
        return replace(result, env_stats=EnvStats.of(stats) if backend else None)

    def evaluate(self, request: EvalRequest, on_finish: OnFinish = noop) -> list[Outcome]:
        """Play this rank's share of `request` without exploring. Returns the outcomes of all ranks."""
        backend, ranks, share = self._backend, self.ranks, request.part(self.ranks.rank, self.ranks.size)
        assert backend is not None
        with ranks.shared_errors():
            own = backend.evaluate(share, on_finish)
        others = [outcome for theirs in ranks.all_gather(own)[1:] for outcome in theirs]
        for outcome in others:
            on_finish(outcome)
        return request.in_order(own + others)

    def base_hash(self) -> str:
        """Return the hash of the starting policy. Refuses ranks that loaded different ones."""
        hashes = self.ranks.all_gather(hash_policy(self.algorithm.policy))
        if len(set(hashes)) > 1:
            raise InputError(
                "The learners loaded different starting weights. Give all of them the same policy.path, and seed "
                "whatever a policy of your own initialises."
            )
        return hashes[0]

    def require_shared(self, file: Path) -> None:
        """Refuse unless every rank sees `file`."""
        with self.ranks.shared_errors():
            require_seen(file)

    def save(self, folder: Path) -> None:
        """Write the weights and the algorithm's state into a checkpoint's `folder`, and index the recording."""
        self._stop.saving = True
        with self.ranks.shared_errors():
            self._write(folder)
            if self._backend is not None:
                self._backend.publish_recording()
        self._stop.saving = self.ranks.rank == 0  # which has more to write

    def verify(self, folder: Path) -> tuple[list[str], int]:
        """Refuse a checkpoint with a missing or damaged file. Returns the algorithm's `check_files`."""
        for file in sorted({folder / WEIGHTS, *folder.glob("[!.]*.safetensors")} - {folder / STATE}):
            read_tensors(file)
        if self._shards:
            read_rows(folder, 0, self._shards)
        tensors = read_tensors(folder / STATE)
        try:
            return self.algorithm.check_files(unflatten_state(tensors))
        except (KeyError, ValueError) as error:
            raise damaged(folder / STATE, "its tensors are not this algorithm's") from error

    def load_state(self, folder: Path) -> None:
        with self.ranks.shared_errors():
            self._read_state(folder)

    def load_weights(self, folder: Path) -> None:
        with self.ranks.shared_errors():
            self._read_weights(folder / WEIGHTS)

    def _write(self, folder: Path) -> None:
        state, part, rank = dict(self.algorithm.state_dict()), self.algorithm.sharded_part, self.ranks.rank
        if part is not None:
            sharded = flatten_state({part: state.pop(part)})
            if rank < self._shards:
                write_rows(folder, sharded, rank, self._shards)
        if rank == 0:
            write_tensors(folder / STATE, flatten_state(state))
            write_tensors(folder / WEIGHTS, self.algorithm.weights())

    def _read_state(self, folder: Path) -> None:
        try:
            sharded = read_rows(folder, self.ranks.rank % self._shards, self._shards) if self._shards else {}
            self.algorithm.load_state_dict(unflatten_state(read_tensors(folder / STATE, verify=False) | sharded))
        except (KeyError, ValueError, RuntimeError) as error:
            raise damaged(folder / STATE, "its tensors, or a shard's, are not this algorithm's") from error

    @torch.no_grad()
    def _read_weights(self, path: Path) -> None:
        stored, weights = read_tensors(path), self.algorithm.weights()
        check_tensors(path, stored, weights)
        for name, weight in weights.items():
            weight.copy_(stored[name])


def require_seen(file: Path) -> None:
    """Refuse unless this machine sees `file`, which another has just written."""
    with suppress(OSError):
        list(file.parent.iterdir())  # makes NFS look again
    if not file.exists():
        raise InputError(f"Not all machines see {file.parent}. Put run.dir on a file system that they share.")


def _as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """An algorithm may give tensors and NumPy numbers. JSON has none of those, nor NaN or infinity."""
    try:
        numbers = {name: value if type(value) is int else float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise RunError(f"An algorithm must return a dict of single numbers as its metrics, not {metrics!r}.") from error
    return {name: value for name, value in numbers.items() if math.isfinite(value)}
