"""What `train` resumes from: a folder for an iteration. The newest two are kept, and the best that each knows."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vla_rl.contracts import InputError
from vla_rl.runs.checkpoints import CheckpointFolder, saved_numbers
from vla_rl.runs.folder import Row, RunFolder, readable_rows
from vla_rl.runs.hashes import began_with, same_hash
from vla_rl.storage import damaged, read_json, read_tensors, without_advice, write_json, write_tensors
from vla_rl.training.loop import WEIGHTS, LearnerRank

_COUNTERS = "counters.json"


@dataclass(frozen=True)
class Counters:
    """A checkpoint's `counters.json`."""

    base_hash: str  # of the policy that the run started from
    reward_hash: str | None = None  # of the classifier that rewards it
    iteration: int = 0  # how many are done
    env_steps: int = 0
    wall_s: float = 0.0
    start_val: float | None = None
    best_iteration: int = 0
    best_val: float | None = None
    start_val_return: float | None = None  # the mean of the simulator's own rewards, under `reward=env`
    best_val_return: float | None = None
    exposure: dict[str, Any] | None = None  # the start states that the policy has met, in this run too
    before: dict[str, Any] | None = None  # the `hash`, `overlap` and `protocol` of the test before training


@dataclass(frozen=True)
class _Whole:
    """A checkpoint whose own files are whole."""

    counters: Counters
    lost: list[str]  # the faults of the stored episodes that it refers to
    episodes: int


def require_checkpoint(run: RunFolder) -> None:
    """Refuse to resume a run that has trained, and has no checkpoint left."""
    if not saved_numbers(run.checkpoints) and (_has_result(run) or readable_rows(run.metrics)):
        raise _cannot_resume(run, f"{run.checkpoints} holds no checkpoint.")


class Checkpoints:
    """Saves and loads them. `resume` writes nothing; call `repair` after it, once the run may write."""

    def __init__(self, run: RunFolder, learner: LearnerRank) -> None:
        self._run, self._learner, self._folder = run, learner, CheckpointFolder(run)
        self._last: Counters | None = None
        self._start: dict[str, Tensor] | None = None  # the starting weights, if checkpoint 0 needs them again
        self.notes: list[str] = []  # what was damaged, and how the run goes on
        self.went_back = self.lost_best = False

    def due(self) -> bool:
        return self._folder.due()

    def newest(self) -> int:
        return max(self._folder.numbers(), default=0)

    def save(self, counters: Counters, metrics: Sequence[Row]) -> None:
        last = self._last or counters
        keep = [counters.best_iteration, last.iteration, last.best_iteration]
        if counters.best_val is None:  # without validation, a run that does harm falls back on its start
            keep.append(0)
        with self._folder.saving(counters.iteration, keep) as aside:
            self._learner.save(aside)
            self._run.write_rows(aside / self._run.metrics.name, metrics)
            write_json(aside / _COUNTERS, asdict(counters))
        self._last = counters
        self._learner.algorithm.on_checkpoint()

    def resume(self, start: Counters, needs_start: bool) -> Counters | None:
        """Load the newest checkpoint that is whole, if there is one. It must have had the same `start`.

        With `needs_start`, the weights of iteration 0 can be loaded after `repair`.
        """
        require_checkpoint(self._run)
        found, faults = self._folder.whole(self._verify), self._folder.faults
        if (newest := next(found, None)) is None:
            if self.newest() or _has_result(self._run):
                raise _cannot_resume(self._run, " ".join(faults))
            self.notes += [f"{fault} The run starts over, which is all that it held." for fault in faults]
            return None
        self._require_same_start(newest.counters, start)
        counters = self._choose(newest, found)

        if counters.best_iteration != counters.iteration and (fault := self._weights_fault(counters.best_iteration)):
            needs_start, self.lost_best = True, counters.best_iteration > 0
            if self.lost_best:
                self.notes.append(f"{fault} It was the best on val so far, and is no longer a candidate.")
                counters = replace(
                    counters, best_iteration=0, best_val=counters.start_val, best_val_return=counters.start_val_return
                )
        if needs_start and self._weights_fault(0):
            self._start = {
                name: each.detach().cpu().clone() for name, each in self._learner.algorithm.weights().items()
            }
        self.load_weights(counters.iteration)
        self._learner.load_state(self._folder.path(counters.iteration))
        self._last = counters
        return counters

    def repair(self) -> None:
        if self._start is not None:
            write_tensors(self._folder.path(0) / WEIGHTS, self._start)
            self._start = None

    def load_weights(self, iteration: int) -> None:
        self._learner.load_weights(self._folder.path(iteration))

    def metrics(self, iteration: int) -> list[Row]:
        """The checkpoint's copy of `metrics.jsonl`."""
        return readable_rows(self._folder.path(iteration) / self._run.metrics.name)

    def _verify(self, path: Path) -> _Whole:
        try:
            counters = Counters(**read_json(path / _COUNTERS, "iteration"))
        except TypeError as error:
            raise damaged(path / _COUNTERS, error) from error
        if counters.iteration != int(path.name):
            raise damaged(path / _COUNTERS, f"it is of iteration {counters.iteration}")
        return _Whole(counters, *self._learner.verify(path))

    def _choose(self, newest: _Whole, older: Iterator[_Whole]) -> Counters:
        """An episode that replay has lost is played again from the previous checkpoint, if that does not hold it."""
        chosen, faults, lost = newest, list(self._folder.faults), newest.lost
        if lost:
            previous, most = next(older, None), len(lost) > max(newest.episodes // 2, 1)
            fault = f"Replay has lost {len(lost)} of its {newest.episodes} episodes: {lost[0]}"
            if previous is not None and not previous.lost and (previous.counters.iteration or not most):
                chosen, faults = previous, [*faults, fault]
            elif most:
                raise _cannot_resume(self._run, fault)
            else:
                self.notes.append(f"{fault} The run went on with the others.")
        self.went_back = bool(faults)
        self.notes += [f"{each} The run went on from iteration {chosen.counters.iteration}." for each in faults]
        return chosen.counters

    def _weights_fault(self, iteration: int) -> str | None:
        try:
            read_tensors(self._folder.path(iteration) / WEIGHTS)
        except InputError as error:
            return without_advice(error)
        return None

    def _require_same_start(self, counters: Counters, start: Counters) -> None:
        path, policy = self._folder.path(counters.iteration), self._learner.algorithm.policy
        if not (same_hash(counters.base_hash, start.base_hash) or began_with(counters.base_hash, policy)):
            raise InputError(
                f"{path} was trained from other starting weights, statistics or conventions than "
                f"{policy.label} has now. Give policy.path= the checkpoint that the run started from."
            )
        if counters.reward_hash != start.reward_hash:
            raise InputError(f"{path} was trained with another reward. Give reward.path= as when the run started.")


def _has_result(run: RunFolder) -> bool:
    return run.policy.exists() or run.summary.exists()


def _cannot_resume(run: RunFolder, cause: str) -> InputError:
    start = f" with the same simulator, from policy.path={run.policy}" if run.policy.exists() else ""
    return InputError(
        f"The run cannot go on, and nothing was changed. {cause} Restore a copy, or start a new run{start}."
    )
