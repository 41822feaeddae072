"""The run folder: the only code that knows its file names."""

import fcntl
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml

from vla_rl.config.recipes import read_stored
from vla_rl.contracts import EnvSpec, InputError, RunError, derive_seed
from vla_rl.data.reading import RECORDED
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.evaluation.statistics import Score, score_rows
from vla_rl.policy import Model, SeenStartStates
from vla_rl.policy.trained_in import write_trained_in
from vla_rl.rollout.play import Outcome
from vla_rl.runs.environment import describe_environment
from vla_rl.storage import (
    FORMAT_VERSION,
    damaged,
    mend,
    read_json,
    read_text,
    remove,
    replacing,
    user_path,
    write_json,
    write_text,
    writing,
)

LOCK = ".lock"


Row = dict[str, Any]

DIAGNOSIS = "doctor"
"""The folder that `doctor` makes in `run.dir`."""

_DEBRIS = re.compile(rf"\{LOCK}|\.(config\.yaml|vla-rl-\w+)\.partial")  # of a run that was killed before it began
# What a file manager, a file system, git, a shell, a scheduler or `doctor` leaves in a folder that is meant for a run.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|lost\+found|\.git(keep|ignore)|\.ipynb_checkpoints"
    rf"|.*\.(log|out|err)|(log|out|output|stdout|stderr)(\.txt)?|{DIAGNOSIS}(-\d+)?"
)
_RESUMABLE = "train", "eval", "deploy", "sft", "classifier"
_STAGES = "before", "after", "eval"


@contextmanager
def locked(folder: Path, key: str = "run.dir") -> Iterator[None]:
    """Keep a second job out of `folder`. The lock is a file, since NFS cannot lock a folder, and dies with us."""
    path = folder / LOCK
    while True:
        try:
            file = path.open("a")
        except OSError as error:
            raise InputError(f"Cannot write in {key}={folder}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{key}={folder} holds a run that is still going. Stop it first.") from None
            except OSError:
                pass  # some file systems have no locks
            if _still_there(path, file.fileno()):  # else its last holder has just deleted it
                try:
                    yield
                finally:
                    with suppress(OSError):  # the folder may be gone, or read-only
                        path.unlink()
                return


def _still_there(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


@dataclass(frozen=True)
class Summary:
    """The main entries of `summary.json` in `dir`. A stage that the command does not have is None."""

    dir: Path
    wall_s: float
    env_steps: int = 0  # actions spent on learning, critic warm-up included
    before: Score | None = None
    after: Score | None = None
    eval: Score | None = None


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))


def require_free(folder: Path, key: str, advice: str = "", beside_litter: bool = False) -> None:
    """Refuse a folder that holds anything, or that cannot be made.

    `beside_litter` allows logs and the like, for a caller that writes into the folder and does not replace it.
    """
    nearest = nearest_existing(folder)
    if not nearest.exists():
        raise InputError(
            f"{key}={folder} cannot be made: {nearest} is a link to {nearest.readlink()}, which does not exist. "
            "Make or mount that folder, or choose another."
        )
    if folder.exists() and not (folder.is_dir() and _is_empty(folder, beside_litter)):
        raise InputError(f"{key}={folder} is in use, and nothing is ever overwritten. Choose another{advice}.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{key}={folder} cannot be made: {nearest} is not a writable folder. Choose another.")


def _is_empty(folder: Path, beside_litter: bool) -> bool:
    if not os.access(folder, os.R_OK):
        return False
    names = (each.name for each in folder.iterdir())
    return all(_DEBRIS.fullmatch(name) or (beside_litter and _LITTER.fullmatch(name)) for name in names)


class RunFolder:
    """The paths of a run's files, and reading and writing them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.environment = path / "config.yaml", path / "environment.json"
        self.metrics, self.episodes = path / "metrics.jsonl", path / "episodes.jsonl"
        self.summary, self.report = path / "summary.json", path / "report.html"
        self.policy, self.checkpoints, self.replay = path / "policy", path / "checkpoints", path / "replay"
        self.recorded, self.videos = path / RECORDED, path / "videos"
        self.conditions, self.tables = path / "evaluation.json", path / "tables"
        self._opened = False

    @classmethod
    def new(cls, wanted: str | None, command: str, label: str | None = None) -> "RunFolder":
        """Return a free folder. Nothing is written until `create`, so a refused command leaves no trace."""
        if wanted is None:
            stem = f"{datetime.now():%Y-%m-%d-%H%M%S}-{label or command}"
            paths = (Path("runs", stem + (f"-{n}" if n > 1 else "")) for n in count(1))
            wanted = str(next(path for path in paths if not path.exists()))
        folder = cls(user_path(wanted))
        resumable = command in _RESUMABLE and os.path.isfile(folder.config)  # noqa: PTH113 - pathlib may raise
        advice = ", or add run.resume=true to continue it" if resumable else ""
        require_free(folder.path, "run.dir", advice, beside_litter=True)
        return folder

    def create(self, settings: Mapping[str, Any], device: torch.device) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():  # of two commands that found the folder free, one wins
            if self.config.exists():
                require_free(self.path, "run.dir")
            self.reopen(settings, device)

    def reopen(self, settings: Mapping[str, Any], device: torch.device) -> None:
        """Write the settings, and mend what a kill has left half done. The caller holds the lock."""
        self.mend()
        values = {"format_version": FORMAT_VERSION, **settings}
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
        if not self.environment.exists():
            write_json(self.environment, describe_environment(device))
        self._opened = True

    def mend(self) -> None:
        with writing(self.path):
            for folder in (self.path, self.checkpoints, self.videos):
                mend(folder)

    def require_there(self) -> None:
        """Call it before a write, which would else make a lost folder anew, without what resuming needs."""
        if self._opened and not self.config.exists():
            raise RunError(
                f"run.dir={self.path} was deleted, moved or unmounted while the command ran. "
                "If it is somewhere else, run.resume=true continues it there."
            )

    def finished(self) -> Summary | None:
        """Return what `summary.json` says, if it can be read and `episodes.jsonl` still has all that it counts."""
        try:
            values = read_json(self.summary, "wall_s")
            scores = {stage: values[stage] for stage in _STAGES if stage in values}
            counted = {stage: each["episodes"] for stage, each in scores.items()}
            if counted != Counter(row["stage"] for row in self.rows(self.episodes)):
                return None
            found = {stage: Score(**each | {"ci95": tuple(each["ci95"])}) for stage, each in scores.items()}
        except (InputError, KeyError, TypeError):
            return None
        return Summary(self.path, values["wall_s"], values.get("env_steps", 0), **found)

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path)

    def set_aside(self, iteration: int, with_policy: bool) -> Path:
        """Move the results of the ending at `iteration` into a folder under `earlier/`, and return that."""
        earlier = self.path / "earlier" / f"{iteration:06d}"
        with writing(earlier):
            earlier.mkdir(parents=True, exist_ok=True)
        results = [self.tables, self.report, self.summary]
        for path in [self.policy, *results] if with_policy else results:
            if path.exists() and not (earlier / path.name).is_dir():
                with writing(earlier):
                    path.replace(earlier / path.name)
        return earlier

    def read_config(self) -> dict[str, Any]:
        return read_stored(self.config)

    def append(self, file: Path, rows: Iterable[Row]) -> None:
        """Append `rows` to a `.jsonl` file. They are on disk when this returns."""
        self.require_there()
        with writing(file), file.open("a", encoding="utf-8") as stream:
            stream.write(_lines(rows))
            stream.flush()
            os.fsync(stream.fileno())

    def rows(self, file: Path) -> list[Row]:
        """Return the lines of a `.jsonl` file, but for a last one that an interruption cut short."""
        try:
            return [json.loads(line) for line in read_text(file).split("\n")[:-1]] if file.exists() else []
        except json.JSONDecodeError as error:
            raise damaged(file, error) from error

    def write_rows(self, file: Path, rows: Iterable[Row]) -> None:
        self.require_there()
        write_text(file, _lines(rows))

    def drop_stage(self, stage: str) -> None:
        """Delete the episodes of `stage`, and their videos."""
        self.write_rows(self.episodes, [row for row in self.rows(self.episodes) if row["stage"] != stage])
        for video in self.videos.glob(f"{stage}-*.mp4"):
            remove(video)

    def video(self, row: Row) -> Path:
        """Return where the video of a line of `episodes.jsonl` is, if it has one."""
        names = [_file_name(name) for name in (row["suite"], row.get("shift")) if name]
        return self.videos / f"{'-'.join([row['stage'], *names])}-task{row['task']}-{row['index']}.mp4"

    def save_policy(self, save: Callable[[Path], None], spec: EnvSpec, seen: SeenStartStates) -> None:
        """Replace `policy/` by the folder that `save` fills."""
        self.require_there()
        with replacing(self.policy) as aside:
            aside.mkdir()
            save(aside)
            write_trained_in(aside, spec, seen, self.read_config().get("sim") if self.config.exists() else None)

    def summarise(
        self,
        suites: Sequence[SuitePlan],
        policy: Model,
        wall_s: float,
        env_steps: int = 0,
        weights: str | None = None,
        **facts: Any,
    ) -> Summary:
        """Write `summary.json`, with a score for every stage that has episodes. `weights` is their hash."""
        self.require_there()
        rows = self.rows(self.episodes)
        stages = dict.fromkeys(row["stage"] for row in rows)
        scores = {stage: score_rows([row for row in rows if row["stage"] == stage]) for stage in stages}
        caveats = [*policy.caveats, *(text for each in suites for text in each.spec.caveats), *facts.get("caveats", ())]
        values = {
            "wall_s": round(wall_s, 1),
            "env_steps": env_steps,
            **{stage: each.to_json() for stage, each in scores.items()},
            "diverged": sum(bool(row.get("diverged")) for row in rows),
            **facts,
            "caveats": list(dict.fromkeys(caveats)),
            "policy": {"label": policy.label, "chunk": policy.chunk, "hash": weights},
            "suites": [suite.describe() for suite in suites],
        }
        write_json(self.summary, values)
        return Summary(self.path, wall_s, env_steps, **scores)


def readable_rows(file: Path) -> list[Row]:
    """Return the lines of a `metrics.jsonl` that are whole, for a caller that can do without the others."""
    rows = []
    for line in file.read_bytes().splitlines() if file.is_file() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "iteration" in row]


def episode_row(stage: str, outcome: Outcome, shift: str | None) -> Row:
    episode = outcome.episode
    row: Row = {"stage": stage, "suite": episode.suite, "shift": shift, "task": episode.task, "split": episode.split}
    row |= {"index": episode.index, "success": outcome.success, "steps": outcome.steps}
    if outcome.env_return is not None:
        row["return"] = outcome.env_return
    return row | ({"diverged": True} if outcome.diverged else {})


def _file_name(name: str) -> str:
    """Return a file name for a suite, which may be named by a path or a module. No two names give the same."""
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", name)[-60:]
    return plain if plain == name else f"{plain}.{derive_seed(name) % 16**6:06x}"


def _lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
