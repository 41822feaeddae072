"""The runs that a comparison is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from vla_rl.contracts import InputError, Task, unknown
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.storage import damaged, read_json, user_path

STAGES = ("before", "after", "eval")


@dataclass(frozen=True)
class Suite:
    """The chosen tasks of one suite under one shift, and how they were played."""

    simulator: str
    name: str
    shift: str | None
    protocol: Mapping[str, str]
    tasks: tuple[Task, ...]

    @property
    def key(self) -> tuple[str, str | None]:
        return self.name, self.shift

    @property
    def title(self) -> str:
        return f"{self.name}, {self.shift} shift" if self.shift else self.name


class Start(NamedTuple):
    """Episodes with equal values here begin alike, whichever run played them."""

    suite: str
    shift: str | None
    task: int
    split: str
    number: int


@dataclass(frozen=True)
class Played:
    """A line of `episodes.jsonl`."""

    stage: str
    suite: str
    task: int
    split: str
    index: int
    success: bool
    steps: int
    shift: str | None = None

    @property
    def start(self) -> Start:
        return Start(self.suite, self.shift, self.task, self.split, self.index)


@dataclass(frozen=True)
class Results:
    folder: RunFolder
    summary: Mapping[str, Any]
    suites: tuple[Suite, ...]
    episodes: tuple[Played, ...]
    metrics: list[Row]
    settings: Mapping[str, Any]
    environment: Mapping[str, Any]

    @property
    def stages(self) -> list[str]:
        return [stage for stage in STAGES if stage in self.summary]

    def outcomes(self, stage: str) -> dict[Start, bool]:
        return {each.start: each.success for each in self.episodes if each.stage == stage}

    def setting(self, section: str, name: str) -> Any:
        """None where the command has no such key."""
        return (self.settings.get(section) or {}).get(name)


def diverged_caveats(rows: Sequence[Row]) -> list[str]:
    """For the lines of `episodes.jsonl` whose simulation blew up, by stage."""
    caveats = []
    for stage in STAGES:
        flags = [bool(row.get("diverged")) for row in rows if row["stage"] == stage]
        if any(flags):
            when = "" if stage == "eval" else f" {stage} training"
            caveats.append(
                f"The simulation diverged in {sum(flags)} of the {len(flags)} episodes{when}. They count as failures, "
                "so the score may be too low."
            )
    return caveats


def read_results(folder: RunFolder) -> Results:
    summary = read_json(folder.summary, "suites", "policy")
    try:
        suites = [
            _build(Suite, each | {"tasks": tuple(_build(Task, task) for task in each["tasks"])})
            for each in summary["suites"]
        ]
        tasks = {(*suite.key, task.index) for suite in suites for task in suite.tasks}
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(folder.summary, error) from error
    try:
        episodes = tuple(_build(Played, row) for row in folder.rows(folder.episodes))
        _check(episodes, tasks, summary)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder.episodes, error) from error
    metrics, environment = folder.rows(folder.metrics), read_json(folder.environment)
    return Results(folder, summary, tuple(suites), episodes, metrics, folder.read_config(), environment)


def _build(cls: Any, values: Row) -> Any:
    return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})


def _check(episodes: tuple[Played, ...], tasks: set[tuple[str, str | None, int]], summary: Row) -> None:
    seen = set()
    for line, each in enumerate(episodes, start=1):
        if not isinstance(each.success, bool):
            raise ValueError(f"success is neither true nor false in line {line}")
        if (each.suite, each.shift, each.task) not in tasks:
            raise ValueError(f"line {line} is of a task that the summary does not list")
        if (each.stage, each.start) in seen:
            raise ValueError(f"line {line} repeats an episode")
        seen.add((each.stage, each.start))
    for stage in summary.keys() & set(STAGES):
        if (count := sum(each.stage == stage for each in episodes)) != summary[stage]["episodes"]:
            raise ValueError(f"it has {count} of the summary's {summary[stage]['episodes']} '{stage}' episodes")


@dataclass(frozen=True)
class Entrant:
    """One stage of one run, under the name that it was given by."""

    name: str
    results: Results
    stage: str

    @cached_property
    def outcomes(self) -> dict[Start, bool]:
        return self.results.outcomes(self.stage)

    @property
    def weights(self) -> str | None:
        """The hash of the policy that played."""
        summary = self.results.summary
        return summary.get("base_hash") if self.stage == "before" else summary["policy"].get("hash")

    @property
    def overlap(self) -> str:
        """Whether the policy that played had met the start states: none, some or unknown."""
        summary = self.results.summary
        whole = summary.get("overlap", "unknown")
        return str(summary.get("base_overlap", whole) if self.stage == "before" else whole)


Side = Sequence[Entrant]  # one for each seed


def read_entrant(name: str) -> Entrant:
    """`name` is a run's folder, or FOLDER:STAGE. A training run stands for its `after`."""
    path, stage = user_path(name), None
    stem, _, suffix = name.rpartition(":")
    if not path.exists() and stem and (suffix in STAGES or user_path(stem).is_dir()):
        path, stage = user_path(stem), suffix
    folder = RunFolder(path)
    if not path.is_dir():
        raise InputError(f"runs names {path}, which is not a folder. Give the run.dir of an eval, train or deploy.")
    if not folder.summary.is_file():
        fix = "Let it finish first" if folder.config.is_file() else "Give the run.dir of an eval, train or deploy"
        raise InputError(f"{path} holds no finished run: it has no {folder.summary.name}. {fix}.")
    if not read_json(folder.summary).keys() & set(STAGES):
        raise InputError(f"The run in {path} evaluated no episode. Score its policy with `vla-rl eval` first.")
    results = read_results(folder)
    if stage is None and results.stages == ["before"]:
        raise InputError(f"The run in {path} stopped before its last evaluation. Resume it, or name {path}:before.")
    if stage is not None and stage not in results.stages:
        raise unknown(f"stage of {path}", stage, results.stages)
    return Entrant(name, results, stage or results.stages[-1])
