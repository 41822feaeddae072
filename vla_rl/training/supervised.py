"""The loop of a supervised fit, which saves now and then and when it is told to stop, and goes on from there."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol

import torch

from vla_rl.algorithms.base import StateDict, flatten_state, unflatten_state
from vla_rl.contracts import InputError
from vla_rl.runs.checkpoints import CheckpointFolder
from vla_rl.runs.folder import Summary
from vla_rl.runs.job import Job
from vla_rl.runs.progress import Display
from vla_rl.stop import Stop
from vla_rl.storage import damaged, discard, is_whole, read_json, read_tensors, write_json, write_tensors

_STATE, _COUNTERS = "state.safetensors", "counters.json"
_LOG_EVERY = 100  # steps
_GRACE_S = 20.0  # for the running step to end


class Fit(Protocol):
    def step(self, number: int) -> float:
        """Make one update, and return its loss. The first is number 0."""

    def state(self) -> StateDict:
        """All that the next step depends on: the weights, the optimiser and the random generators."""

    def load_state(self, state: StateDict, done: int) -> None:
        """Be as after `done` steps. The tensors are mapped from a file, so copy what is kept."""


@dataclass(frozen=True)
class _Saved:
    state: StateDict
    losses: list[float]
    identity: dict[str, str]
    wall_s: float


class Fitting:
    """Use it within `job`: `finished`, `check`, `run`, write the results, and `close`.

    `result` is what the command will write. Nothing is written before `run`.
    """

    def __init__(self, job: Job, result: Path) -> None:
        self._sitting, self._folder, self._result = job, job.folder, result
        self._checkpoints = CheckpointFolder(job.folder)
        self._saved: _Saved | None = None
        self._identity: dict[str, str] = {}
        self.caveats: list[str] = []

    def finished(self) -> Summary | None:
        """The summary of a resumed run that has nothing left to do. One that cannot go on is refused."""
        folder, faults = self._folder, self._checkpoints.faults
        if not self._sitting.resumes:
            return None
        if not folder.checkpoints.exists() and is_whole(self._result) and (summary := self._sitting.finished()):
            folder.mend()
            return summary
        self._saved = next(self._checkpoints.whole(_read), None)
        if self._saved is not None:
            self.caveats += [f"{fault} The run went on from step {len(self._saved.losses)}." for fault in faults]
        elif self._result.exists():
            raise InputError(
                f"{folder.checkpoints} holds no whole checkpoint, and starting over would replace {self._result}. "
                "Use that if it loads, or start a new run."
            )
        elif faults:
            raise InputError(f"{' '.join(faults)} Restore a copy, or delete {folder.checkpoints} to start over.")
        return None

    def check(self, identity: Mapping[str, str]) -> None:
        """Refuse to go on from other inputs. `identity` has a hash for each, under a plural noun such as "labels"."""
        self._identity = dict(identity)
        for name, found in identity.items():
            if self._saved is not None and self._saved.identity.get(name) != found:
                raise InputError(
                    f"The run in {self._folder.path} began with other {name}. Restore those, or start a new run."
                )

    def run(self, fit: Fit, steps: int, device: torch.device, display: Display, title: str) -> float:
        """Make the steps that are left, and write `metrics.jsonl`. Returns the mean of the last losses."""
        folder, losses = self._folder, self._resume(fit, device)
        display.note(*self.caveats)
        if self._sitting.resumes:
            display.say(f"Resuming after {len(losses)} of {steps} steps.")
        logged = (step for step in range(1, len(losses) + 1) if _is_logged(step, steps))
        folder.write_rows(folder.metrics, [_row(losses, step) for step in logged])

        stop, previous = Stop(), len(losses)
        with stop.on_signals(_GRACE_S, display.say), display.bar(title, steps) as show:
            while len(losses) < steps:
                stop.waits = True
                losses.append(fit.step(len(losses)))
                row = _row(losses, done := len(losses))
                show(done, f"loss {row['loss']:.3f}")
                if _is_logged(done, steps):
                    folder.append(folder.metrics, [row])
                if stop.asked or done == steps or self._checkpoints.due():
                    stop.saving = True
                    self._save(fit, losses, previous)
                    previous = done
                    stop.release()
        return _row(losses, steps)["loss"]

    def close(self) -> None:
        """The results are on disk, so the checkpoints can go."""
        discard(self._folder.checkpoints)

    def _resume(self, fit: Fit, device: torch.device) -> list[float]:
        """Open the folder. Returns the losses so far."""
        saved, self._saved = self._saved, None  # a mapped file would keep its space once it is deleted
        if saved is None:
            self._sitting.open(device)
            return []
        try:
            fit.load_state(saved.state, len(saved.losses))
        except (KeyError, ValueError, RuntimeError) as error:
            path = self._checkpoints.path(len(saved.losses)) / _STATE
            raise damaged(path, "its tensors are not this model's") from error
        self._sitting.open(device, saved.wall_s)
        return saved.losses

    def _save(self, fit: Fit, losses: list[float], previous: int) -> None:
        with self._checkpoints.saving(len(losses), keep=[previous]) as aside:
            progress = {"fitting": {"losses": torch.tensor(losses, dtype=torch.float64)}}
            write_tensors(aside / _STATE, flatten_state(fit.state() | progress))
            write_json(aside / _COUNTERS, {"identity": self._identity, "wall_s": self._sitting.wall_s()})


def _read(checkpoint: Path) -> _Saved:
    counters = read_json(checkpoint / _COUNTERS, "identity", "wall_s")
    state = unflatten_state(read_tensors(checkpoint / _STATE))
    return _Saved(state, state.pop("fitting")["losses"].tolist(), counters["identity"], counters["wall_s"])


def _is_logged(step: int, steps: int) -> bool:
    return step % _LOG_EVERY == 0 or step == steps


def _row(losses: list[float], step: int) -> dict[str, float]:
    return {"step": step, "loss": fmean(losses[max(step - _LOG_EVERY, 0) : step])}
