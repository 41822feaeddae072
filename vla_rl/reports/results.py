"""Reading a finished run's folder: its summary, its evaluated episodes, its metrics and its settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from vla_rl.contracts import InputError, Task, unknown
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.storage import damaged, read_json, user_path

STAGES = ("before", "after", "eval")


@dataclass(frozen=True)
class SuiteRecord:
    """An entry of a summary's `suites`: the chosen tasks of one suite under one shift, and their protocol."""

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


class StartState(NamedTuple):
    """What pairs episodes across runs: those with equal values begin alike."""

    suite: str
    shift: str | None
    task: int
    split: str
    number: int


@dataclass(frozen=True)
class EpisodeRecord:
    """A line of `episodes.jsonl`."""

    stage: str
    suite: str
    task: int
    split: str
    index: int
    success: bool
    steps: int
    shift: str | None = None
    env_return: float | None = None  # stored as `return`, if the simulator gives rewards of its own

    @property
    def start(self) -> StartState:
        return StartState(self.suite, self.shift, self.task, self.split, self.index)


@dataclass(frozen=True)
class RunResults:
    """The contents of a run's folder. `settings` is its `config.yaml`."""

    folder: RunFolder
    summary: Mapping[str, Any]
    suites: tuple[SuiteRecord, ...]
    episodes: tuple[EpisodeRecord, ...]
    metrics: list[Row]
    settings: Mapping[str, Any]
    environment: Mapping[str, Any]

    @property
    def stages(self) -> list[str]:
        return [stage for stage in STAGES if stage in self.summary]

    def outcomes(self, stage: str) -> dict[StartState, bool]:
        return {each.start: each.success for each in self.episodes if each.stage == stage}

    def returns(self, stage: str) -> dict[StartState, float]:
        """Return the simulator's own return for those episodes of `stage` that have one."""
        episodes = (each for each in self.episodes if each.stage == stage)
        return {each.start: each.env_return for each in episodes if each.env_return is not None}

    def setting(self, section: str, name: str) -> Any:
        """Return the setting `section.name`, or None if the run's command has no such key."""
        return (self.settings.get(section) or {}).get(name)


@dataclass(frozen=True)
class RunStage:
    """One stage of one run, under the name that the user gave to `compare`."""

    name: str
    results: RunResults
    stage: str

    @cached_property
    def outcomes(self) -> dict[StartState, bool]:
        return self.results.outcomes(self.stage)

    @cached_property
    def returns(self) -> dict[StartState, float]:
        return self.results.returns(self.stage)

    @property
    def weights(self) -> str | None:
        """The hash of the policy that played."""
        summary = self.results.summary
        return summary.get("base_hash") if self.stage == "before" else summary["policy"].get("hash")

    @property
    def overlap(self) -> str:
        """Whether the policy that played had seen the start states in training: none, some or unknown."""
        summary = self.results.summary
        whole = summary.get("overlap", "unknown")
        return str(summary.get("base_overlap", whole) if self.stage == "before" else whole)


Side = Sequence[RunStage]  # one method in a comparison: a run for each seed


def read_results(folder: RunFolder) -> RunResults:
    """Read a run's folder. Raises `InputError` if a file is damaged, or if its episodes and summary disagree."""
    summary = read_json(folder.summary, "suites", "policy")
    try:
        suites = [
            _build(SuiteRecord, each | {"tasks": tuple(_build(Task, task) for task in each["tasks"])})
            for each in summary["suites"]
        ]
        tasks = {(*suite.key, task.index) for suite in suites for task in suite.tasks}
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(folder.summary, error) from error
    rows = folder.rows(folder.episodes)
    try:
        episodes = tuple(_build(EpisodeRecord, row | {"env_return": row.get("return")}) for row in rows)
        _check_episodes(episodes, tasks, summary)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder.episodes, error) from error
    metrics, environment = folder.rows(folder.metrics), read_json(folder.environment)
    return RunResults(folder, summary, tuple(suites), episodes, metrics, folder.read_config(), environment)


def read_run_stage(name: str) -> RunStage:
    """Read `FOLDER` or `FOLDER:STAGE`. Without a stage, a training run stands for its `after`."""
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
    return RunStage(name, results, stage or results.stages[-1])


def diverged_caveats(rows: Sequence[Row]) -> list[str]:
    """Return a caveat for each stage in which the simulation diverged. `rows` are the lines of `episodes.jsonl`."""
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


def is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _build(cls: Any, values: Row) -> Any:
    """Make the dataclass `cls` from those of `values` that are its fields."""
    return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})


def _check_episodes(episodes: tuple[EpisodeRecord, ...], tasks: set[tuple[str, str | None, int]], summary: Row) -> None:
    seen = set()
    for line, each in enumerate(episodes, start=1):
        if not isinstance(each.success, bool):
            raise ValueError(f"success is neither true nor false in line {line}")
        if each.env_return is not None and not is_finite_number(each.env_return):
            raise ValueError(f"return is not a finite number in line {line}")
        if (each.suite, each.shift, each.task) not in tasks:
            raise ValueError(f"line {line} is of a task that the summary does not list")
        if (each.stage, each.start) in seen:
            raise ValueError(f"line {line} repeats an episode")
        seen.add((each.stage, each.start))
    for stage in summary.keys() & set(STAGES):
        if (count := sum(each.stage == stage for each in episodes)) != summary[stage]["episodes"]:
            raise ValueError(f"it has {count} of the summary's {summary[stage]['episodes']} '{stage}' episodes")
