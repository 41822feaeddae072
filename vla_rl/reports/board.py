"""Scores by suite and task for one or more sides: the stages of a run, or the runs of a comparison."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vla_rl.contracts import Task
from vla_rl.evaluation.statistics import (
    Difference,
    Score,
    cluster_means,
    clustered_difference,
    clustered_score,
    difference_over_seeds,
    holm,
    number_clusters,
    score_over_seeds,
)
from vla_rl.reports.results import Start, Suite

Outcomes = Mapping[Start, bool]


@dataclass(frozen=True)
class Line:
    """A task's, a suite's or the total's score for each side, and each later side's difference from the first.

    `episodes` counts start states. A task's p-values are adjusted by Holm's method for all the tasks.
    """

    suite: Suite | None
    task: Task | None
    episodes: int
    scores: tuple[Score, ...]
    differences: tuple[Difference, ...]
    flagged: bool = False  # the sides played it under different protocols


@dataclass(frozen=True)
class Board:
    """`total` is over the suites that are not flagged, if there are any."""

    sides: tuple[str, ...]
    total: Line | None
    suites: tuple[Line, ...]
    tasks: tuple[Line, ...]

    def tasks_of(self, suite: Suite) -> list[Line]:
        return [line for line in self.tasks if line.suite is suite]

    def worse(self, number: int) -> list[Line]:
        """The tasks whose difference `number` is negative, worst first."""
        lines = [line for line in self.tasks if line.differences[number].difference < 0 and not line.flagged]
        return sorted(lines, key=lambda line: line.differences[number].difference)


def tabulate(
    suites: Sequence[Suite],
    sides: Mapping[str, Sequence[Outcomes]],
    flagged: Collection[tuple[str, str | None]] = (),
) -> Board:
    """Each side is one run for each seed. Only the episodes that every run played count."""
    starts = shared_starts([run for runs in sides.values() for run in runs])
    outcomes = [np.array([[run[start] for start in starts] for run in runs], bool) for runs in sides.values()]
    places: dict[tuple[str, str | None, int], list[int]] = defaultdict(list)
    for place, start in enumerate(starts):
        places[start.suite, start.shift, start.task].append(place)
    strata = np.zeros(len(starts), int)
    for number, each in enumerate(places.values()):
        strata[each] = number

    def line(suite: Suite | None, task: Task | None, chosen: list[int]) -> Line:
        parts, tasks = [side[:, chosen] for side in outcomes], strata[chosen]
        clusters = number_clusters(starts[place]._replace(shift=None) for place in chosen)
        scores = tuple(_score(part, tasks, clusters) for part in parts)
        differences = tuple(_difference(parts[0], part, tasks, clusters) for part in parts[1:])
        return Line(suite, task, len(chosen), scores, differences, suite is not None and suite.key in flagged)

    suite_lines, task_lines, counted = [], [], []
    for suite in suites:
        played = {task: places[key] for task in suite.tasks if (key := (*suite.key, task.index)) in places}
        task_lines += [line(suite, task, chosen) for task, chosen in played.items()]
        if together := [place for chosen in played.values() for place in chosen]:
            suite_lines.append(line(suite, None, together))
            counted += [] if suite.key in flagged else together
    total = line(None, None, counted) if counted else None
    return Board(tuple(sides), total, tuple(suite_lines), _adjusted(task_lines, len(sides) - 1))


def shared_starts(runs: Sequence[Outcomes]) -> list[Start]:
    """In an order that does not depend on the one in which they were played."""
    shared = set.intersection(*map(set, runs)) if runs else set()
    return sorted(shared, key=lambda start: start._replace(shift=start.shift or ""))


def _score(runs: np.ndarray, tasks: np.ndarray, clusters: np.ndarray) -> Score:
    if len(runs) == 1:
        return clustered_score(runs[0], clusters)
    return replace(score_over_seeds(cluster_means(runs, clusters), _strata(tasks, clusters)), episodes=runs.size)


def _difference(first: np.ndarray, second: np.ndarray, tasks: np.ndarray, clusters: np.ndarray) -> Difference:
    if len(first) == len(second) == 1:
        return clustered_difference(first[0], second[0], clusters)
    means = cluster_means(first, clusters), cluster_means(second, clusters)
    return difference_over_seeds(*means, _strata(tasks, clusters))


def _strata(tasks: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """The task of each cluster."""
    return tasks[np.unique(clusters, return_index=True)[1]]


def _adjusted(lines: Sequence[Line], count: int) -> tuple[Line, ...]:
    differences = [list(line.differences) for line in lines]
    for number in range(count):
        tested = {place: p for place, row in enumerate(differences) if (p := row[number].p) is not None}
        for place, p in zip(tested, holm(list(tested.values())), strict=True):
            differences[place][number] = replace(differences[place][number], p=p)
    return tuple(replace(line, differences=tuple(row)) for line, row in zip(lines, differences, strict=True))
