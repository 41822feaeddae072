"""The `run.*`, `eval.*` and `val.*` settings, which several commands share."""

from dataclasses import dataclass
from typing import Literal

from vla_rl.contracts import bounded, require
from vla_rl.contracts.errors import MAX_EPISODES, MAX_GIB


@dataclass
class RunConfig:
    dir: str | None = None  # null: a new folder under runs/


@dataclass
class ResumableRunConfig(RunConfig):
    resume: bool = False

    def __post_init__(self) -> None:
        require(bool(self.dir) or not self.resume, "run.dir", self.dir, "the run to continue with run.resume")


@dataclass
class TrainRunConfig(ResumableRunConfig):
    max_hours: float | None = bounded(None, gt=0)  # of training in this job, without the final evaluation
    record_gib: float | None = bounded(None, gt=0, le=MAX_GIB)  # for a simulator's `train` episodes; null: none is kept


@dataclass
class EvalConfig:
    episodes: int = bounded(50, ge=1, le=MAX_EPISODES)  # per task
    videos: int = bounded(4, ge=0, le=100)  # per suite, shift and stage


@dataclass
class SplitEvalConfig(EvalConfig):
    split: Literal["test", "val", "train"] = "test"


@dataclass
class StandaloneEvalConfig(SplitEvalConfig):
    shuffle_instructions: bool = False  # a control: the instructions are shuffled among the episodes


@dataclass
class ValidationConfig:
    episodes: int = bounded(50, ge=0, le=MAX_EPISODES)  # per task; 0: no validation
    every: int = bounded(20, ge=1)  # iterations

    def unused_keys(self) -> dict[str, str]:
        return {} if self.episodes else {"every": "val.episodes is 0"}
