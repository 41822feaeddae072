"""What a finished run measured, read from its folder's files alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from vla_rl.contracts import Task
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.storage import damaged, read_json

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
