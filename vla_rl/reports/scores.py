"""Success rates and mean returns by suite and task. A side is a stage of a run, or a method in a comparison."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vla_rl.contracts import Task
from vla_rl.evaluation.statistics import (
    Difference,
    Mean,
    Score,
    cluster_means,
    clustered_difference,
    clustered_score,
    difference_over_seeds,
    holm,
    mean_return,
    number_clusters,
    score_over_seeds,
)
from vla_rl.reports.results import RunStage, StartState, SuiteRecord

Outcomes = Mapping[StartState, bool]


@dataclass(frozen=True)
class ScoreRow:
    """Each side's score on a task, a suite or all suites, and each later side's difference from the first.

    A suite's row has no `task`, and the total has no `suite` either. `episodes` counts the episodes of one run. A
    task's p-values are adjusted by Holm's method for the number of tasks.
    """

    suite: SuiteRecord | None
    task: Task | None
    episodes: int
    scores: tuple[Score, ...]
    differences: tuple[Difference, ...]
    flagged: bool = False  # the sides played it under different protocols
    returns: tuple[Mean, ...] = ()  # for each side, over the episodes that have a return in every run; else empty
    return_differences: tuple[Mean, ...] = ()


@dataclass(frozen=True)
class ScoreTable:
    """The rows of a report. `total` covers the suites that are not flagged, and is None if there are none."""

    sides: tuple[str, ...]
    total: ScoreRow | None
    suites: tuple[ScoreRow, ...]
    tasks: tuple[ScoreRow, ...]

    def tasks_of(self, suite: SuiteRecord) -> list[ScoreRow]:
        return [row for row in self.tasks if row.suite is suite]

    def worse(self, number: int) -> list[ScoreRow]:
        """Return the tasks whose `differences[number]` is negative, worst first."""
        rows = [row for row in self.tasks if row.differences[number].difference < 0 and not row.flagged]
        return sorted(rows, key=lambda row: row.differences[number].difference)


def tabulate(
    suites: Sequence[SuiteRecord],
    sides: Mapping[str, Sequence[RunStage]],
    flagged: Collection[tuple[str, str | None]] = (),
) -> ScoreTable:
    """Score `sides`, each of which has a run for every seed, on the episodes that all the runs played.

    `flagged` holds the keys of the suites that are left out of the total.
    """
    starts = shared_starts([run.outcomes for side in sides.values() for run in side])
    outcomes = [np.array([[run.outcomes[start] for start in starts] for run in side], bool) for side in sides.values()]
    returns = [
        np.array([[run.returns.get(start, np.nan) for start in starts] for run in side], float)
        for side in sides.values()
    ]
    by_task: dict[tuple[str, str | None, int], list[int]] = defaultdict(list)  # indices into `starts`
    for index, start in enumerate(starts):
        by_task[start.suite, start.shift, start.task].append(index)
    task_numbers = np.zeros(len(starts), int)
    for number, indices in enumerate(by_task.values()):
        task_numbers[indices] = number

    def cluster(indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        return task_numbers[indices], number_clusters(starts[index]._replace(shift=None) for index in indices)

    def make_row(suite: SuiteRecord | None, task: Task | None, indices: list[int]) -> ScoreRow:
        tasks, clusters = cluster(indices)
        parts = [side[:, indices] for side in outcomes]
        scores = tuple(_score(part, tasks, clusters) for part in parts)
        differences = tuple(_difference(parts[0], part, tasks, clusters) for part in parts[1:])
        row = ScoreRow(suite, task, len(indices), scores, differences, suite is not None and suite.key in flagged)
        indices = [index for index in indices if not any(np.isnan(side[:, index]).any() for side in returns)]
        return _with_returns(row, [side[:, indices] for side in returns], *cluster(indices)) if indices else row

    suite_rows, task_rows, counted = [], [], []
    for suite in suites:
        played = {task: by_task[key] for task in suite.tasks if (key := (*suite.key, task.index)) in by_task}
        task_rows += [make_row(suite, task, indices) for task, indices in played.items()]
        if in_suite := [index for indices in played.values() for index in indices]:
            suite_rows.append(make_row(suite, None, in_suite))
            if suite.key not in flagged:
                counted += in_suite
    total = make_row(None, None, counted) if counted else None
    return ScoreTable(tuple(sides), total, tuple(suite_rows), _holm_adjusted(task_rows, len(sides) - 1))


def shared_starts(runs: Sequence[Outcomes]) -> list[StartState]:
    """Return the start states that every run played, in an order that does not depend on the order of playing."""
    shared = set.intersection(*map(set, runs)) if runs else set()
    return sorted(shared, key=lambda start: start._replace(shift=start.shift or ""))


def _score(runs: np.ndarray, tasks: np.ndarray, clusters: np.ndarray) -> Score:
    if len(runs) == 1:
        return clustered_score(runs[0], clusters)
    return replace(score_over_seeds(cluster_means(runs, clusters), _cluster_tasks(tasks, clusters)), episodes=runs.size)


def _difference(first: np.ndarray, second: np.ndarray, tasks: np.ndarray, clusters: np.ndarray) -> Difference:
    if len(first) == len(second) == 1:
        return clustered_difference(first[0], second[0], clusters)
    means = cluster_means(first, clusters), cluster_means(second, clusters)
    return difference_over_seeds(*means, _cluster_tasks(tasks, clusters))


def _with_returns(row: ScoreRow, sides: list[np.ndarray], tasks: np.ndarray, clusters: np.ndarray) -> ScoreRow:
    tasks = _cluster_tasks(tasks, clusters)
    means = tuple(mean_return(side, tasks, clusters) for side in sides)
    differences = tuple(mean_return(side, tasks, clusters, first=sides[0]) for side in sides[1:])
    return replace(row, returns=means, return_differences=differences)


def _cluster_tasks(tasks: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return the task of each cluster, given the task and the cluster of each episode."""
    return tasks[np.unique(clusters, return_index=True)[1]]


def _holm_adjusted(rows: Sequence[ScoreRow], comparisons: int) -> tuple[ScoreRow, ...]:
    """Adjust the p-values of each comparison for the number of rows."""
    differences = [list(row.differences) for row in rows]
    for number in range(comparisons):
        tested = {index: p for index, each in enumerate(differences) if (p := each[number].p) is not None}
        for index, p in zip(tested, holm(list(tested.values())), strict=True):
            differences[index][number] = replace(differences[index][number], p=p)
    return tuple(replace(row, differences=tuple(each)) for row, each in zip(rows, differences, strict=True))
