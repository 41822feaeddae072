"""A supervised run around the loop, for `sft` and `classifier`: it logs the loss, saves now and then, and resumes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from vla_rl.contracts import InputError
from vla_rl.runs.checkpoints import CheckpointFolder
from vla_rl.runs.folder import Summary
from vla_rl.runs.job import Job
from vla_rl.runs.progress import Display
from vla_rl.stop import Stop
from vla_rl.storage import discard, is_whole, read_json, read_tensors, write_json, write_tensors
from vla_rl.training.loop import Iteration, LearnerRank, Monitor, run_loop

_LOSSES, _COUNTERS = "losses.safetensors", "counters.json"
_LOG_EVERY = 100  # steps


@dataclass(frozen=True)
class _Saved:
    losses: list[float]
    identity: dict[str, str]
    wall_s: float


class SupervisedRun(Monitor):
    """Within `job`, on rank 0: call `earlier_result`, `check` and `run`, then write the results, and `close`.

    `result` is what the command will write. Nothing is written before `run`.
    """

    def __init__(self, job: Job, result: Path) -> None:
        self._job, self._folder, self._result = job, job.folder, result
        self._checkpoints = CheckpointFolder(job.folder)
        self._saved: _Saved | None = None
        self._identity: dict[str, str] = {}
        self._losses: list[float] = []
        self.caveats: list[str] = []

    def earlier_result(self) -> Summary | None:
        """Return the summary of a resumed run that has nothing left to do. One that cannot go on is refused."""
        folder, faults = self._folder, self._checkpoints.faults
        if not self._job.resumes:
            return None
        if not folder.checkpoints.exists() and is_whole(self._result) and (summary := self._job.finished()):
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

    def run(
        self, learner: LearnerRank, steps: int, device: torch.device, display: Display, title: str, stop: Stop
    ) -> float:
        """Take the steps that are left of `steps`, and write `metrics.jsonl`. Returns the mean of the last losses."""
        self._learner, self._steps = learner, steps
        if self._saved is not None:
            self._losses = self._saved.losses
            learner.load_weights(self._checkpoints.path(self.done))
            learner.load_state(self._checkpoints.path(self.done))
        self._job.open(device, self._saved.wall_s if self._saved else 0.0)
        learner.require_shared(self._folder.config)
        display.note(*self.caveats)
        if self._job.resumes:
            display.say(f"Resuming after {self.done} of {steps} steps.")
        logged = [self._row(step) for step in range(1, self.done + 1) if self._is_logged(step)]
        self._folder.write_rows(self._folder.metrics, logged)
        self._previous = self.done  # the step of the latest checkpoint
        with display.bar(title, steps) as self._show:
            run_loop(learner, self, stop)
        return self._row(steps)["loss"]

    def close(self) -> None:
        """The results are on disk, so the checkpoints can go."""
        discard(self._folder.checkpoints)

    @property
    def done(self) -> int:
        return len(self._losses)

    def finished(self) -> bool:
        return self.done >= self._steps

    def record(self, result: Iteration) -> bool:
        self._losses.append(result.metrics["loss"])
        if self._is_logged(self.done):
            self._folder.append(self._folder.metrics, [self._row(self.done)])
        return self.finished() or self._checkpoints.due()

    def checkpoint(self) -> None:
        with self._checkpoints.saving(self.done, keep=[self._previous]) as aside:
            self._learner.save(aside)
            write_tensors(aside / _LOSSES, {"losses": torch.tensor(self._losses, dtype=torch.float64)})
            files = sorted(file.name for file in aside.glob("*.safetensors"))
            write_json(aside / _COUNTERS, {"identity": self._identity, "wall_s": self._job.wall_s(), "files": files})
        self._previous = self.done

    def show_progress(self) -> None:
        self._show(self.done, f"loss {self._row(self.done)['loss']:.3f}")

    def _is_logged(self, step: int) -> bool:
        return step % _LOG_EVERY == 0 or step == self._steps

    def _row(self, step: int) -> dict[str, float]:
        return {"step": step, "loss": fmean(self._losses[max(step - _LOG_EVERY, 0) : step])}


def _read(checkpoint: Path) -> _Saved:
    """Refuses a checkpoint with a missing or damaged file."""
    counters = read_json(checkpoint / _COUNTERS, "identity", "wall_s", "files")
    for name in counters["files"]:
        read_tensors(checkpoint / name)
    return _Saved(read_tensors(checkpoint / _LOSSES)["losses"].tolist(), counters["identity"], counters["wall_s"])
