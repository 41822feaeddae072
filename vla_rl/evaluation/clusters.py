"""Scores and differences over episodes that share start states, as the shifts of one suite do.

`clusters` gives each episode's start state a number. Intervals are those of fewer, independent episodes: the real
number divided by the design effect (Kish, 1965). Where no start is shared, they are the usual ones.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vla_rl.evaluation.statistics import Difference, Score, paired_difference, score, tango_interval, wilson_interval


def number_clusters(starts: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(start, len(numbers)) for start in starts])


def score_rows(rows: Sequence[Mapping[str, Any]]) -> Score:
    """Of one stage's lines of `episodes.jsonl`."""
    clusters = number_clusters((row["suite"], row["task"], row["split"], row["index"]) for row in rows)
    return clustered_score(np.array([row["success"] for row in rows], bool), clusters)


def clustered_score(successes: np.ndarray, clusters: np.ndarray) -> Score:
    plain = score(successes.tolist())
    if (effect := _design_effect(successes.astype(float), clusters)) == 1:
        return plain
    return replace(plain, ci95=wilson_interval(plain.success, plain.episodes / effect))


def clustered_difference(first: np.ndarray, second: np.ndarray, clusters: np.ndarray) -> Difference:
    changes = second.astype(int) - first
    gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
    plain = paired_difference(gained, lost, len(changes))
    if np.bincount(clusters).max() == 1:
        return plain
    effect = _design_effect(changes.astype(float), clusters)
    interval = tango_interval(gained / effect, lost / effect, len(changes) / effect)
    return replace(plain, ci95=interval, p=_sign_flip_p(np.bincount(clusters, changes).round().astype(int)))


def cluster_means(outcomes: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """`[seeds, episodes]` to `[seeds, clusters]`, weighted so that each seed's mean stays."""
    sums = np.array([np.bincount(clusters, run) for run in outcomes])
    return sums / (len(clusters) / sums.shape[1])


def _design_effect(values: np.ndarray, clusters: np.ndarray) -> float:
    """The variance of the mean, over what it would be for independent episodes. It is never taken to be below 1."""
    sizes, deviations = np.bincount(clusters), values - values.mean()
    if sizes.max() == 1 or not deviations.any():  # episodes that all end alike may as well be copies
        return len(values) / len(sizes)
    return max(1.0, float(np.square(np.bincount(clusters, deviations)).sum() / np.square(deviations).sum()))


def _sign_flip_p(sums: np.ndarray) -> float:
    """McNemar's exact test, extended: under no effect, each cluster's net change has either sign as likely."""
    chances = np.ones(1)  # of each total of the sizes whose sign is positive
    for size in np.abs(sums[sums != 0]):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    smaller = min(sums[sums > 0].sum(), -sums[sums < 0].sum())
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))
