"""Success rates, and paired differences between them, with their uncertainty.

`clusters` gives each episode's start state a number. Intervals are those of fewer, independent episodes: the real
number divided by the design effect (Kish, 1965). Where no start is shared, they are the usual ones.

Outcomes are [seeds, episodes] and `tasks` is [episodes]. A replicate draws episodes with replacement within each
task, the same ones for every run, so pairs stay together. Seeds are not resampled: three would give an interval no
wider than their range, and doing it task by task would ignore that one seed's policy plays all tasks. Their
spread enters each replicate as a draw from Student's t instead.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

LEVEL = 0.05  # of every test
Z = NormalDist().inv_cdf(1 - LEVEL / 2)


@dataclass(frozen=True)
class Score:
    """`success` is a fraction of `episodes`; `ci95` is its 95% interval, which for one run is Wilson's."""

    success: float
    episodes: int
    ci95: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.ci95
        return f"{self.success:.1%} of {self.episodes} episodes (95% interval {low:.1%} to {high:.1%})"


@dataclass(frozen=True)
class Difference:
    """The second success rate minus the first, on identical episodes, and its 95% interval.

    The second solved `gained` episodes that the first did not, and `lost` is the reverse. `p` is the exact
    two-sided McNemar test of the two. All three are None where a side has several seeds.
    """

    difference: float
    ci95: tuple[float, float]
    gained: int | None = None
    lost: int | None = None
    p: float | None = None


def score(successes: Iterable[bool]) -> Score:
    flags = list(successes)
    success = sum(flags) / len(flags)
    return Score(success, len(flags), wilson_interval(success, len(flags)))


def wilson_interval(success: float, episodes: float) -> tuple[float, float]:
    """`episodes` may be an effective number, and so no whole one, which SciPy's does not take."""
    spread = Z * math.sqrt(Z**2 + 4 * episodes * success * (1 - success))
    low, high = ((2 * episodes * success + Z**2 + sign * spread) / (2 * (episodes + Z**2)) for sign in (-1, 1))
    return 0.0 if success == 0 else float(low), 1.0 if success == 1 else float(high)


def paired_difference(gained: int, lost: int, episodes: int) -> Difference:
    from scipy.stats import binom

    p = min(1.0, 2 * float(binom.cdf(min(gained, lost), gained + lost, 0.5)))
    return Difference((gained - lost) / episodes, tango_interval(gained, lost, episodes), gained, lost, p)


def tango_interval(gained: float, lost: float, episodes: float) -> tuple[float, float]:
    return -_upper_bound(lost, gained, episodes), _upper_bound(gained, lost, episodes)


def chance_of_fall(first: float, first_episodes: int, second: float, second_episodes: int) -> float:
    """Fisher's exact one-sided test that the second success rate is lower, on separate episodes."""
    from scipy.stats import hypergeom

    earlier, later = round(first * first_episodes), round(second * second_episodes)
    return float(hypergeom.cdf(later, first_episodes + second_episodes, earlier + later, second_episodes))


def holm(ps: Sequence[float]) -> list[float]:
    """Holm's adjustment: the chance of any false finding among these tests is at most the level."""
    adjusted, highest = [1.0] * len(ps), 0.0
    for rank, place in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[place] = highest = max(highest, min(1.0, (len(ps) - rank) * ps[place]))
    return adjusted


def _upper_bound(gained: float, lost: float, episodes: float) -> float:
    """Of Tango's score interval (Statistics in Medicine 17, 1998), which is Wilson's idea applied to pairs."""
    from scipy.optimize import brentq

    def excess(difference: float) -> float:
        # The likeliest chance of losing an episode, given this difference, is a root of 2n q² + b q + c.
        b = (2 * episodes - gained + lost) * difference - gained - lost
        c = -lost * difference * (1 - difference)
        losing = (math.sqrt(max(0.0, b * b - 8 * episodes * c)) - b) / (4 * episodes)
        variance = max(0.0, episodes * (2 * losing + difference * (1 - difference)))
        return episodes * difference - (gained - lost) - Z * math.sqrt(variance)

    if gained == episodes:
        return 1.0
    # With no discordant pair, or only losses, the estimate itself is a root too.
    return float(brentq(excess, (gained - lost + 1e-6) / episodes, 1.0))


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


REPLICATES = 10_000


def score_over_seeds(outcomes: np.ndarray, tasks: np.ndarray, replicates: int = REPLICATES) -> Score:
    mean, low, high = _interval([outcomes.astype(float)], tasks, replicates)
    return Score(mean, outcomes.size, (max(low, 0.0), min(high, 1.0)))


def difference_over_seeds(
    first: np.ndarray, second: np.ndarray, tasks: np.ndarray, replicates: int = REPLICATES
) -> Difference:
    """The sides' seeds count as independent. A side with one run counts as a fixed policy."""
    mean, low, high = _interval([-first.astype(float), second.astype(float)], tasks, replicates)
    return Difference(mean, (max(low, -1.0), min(high, 1.0)))


def _interval(sides: Sequence[np.ndarray], tasks: np.ndarray, replicates: int) -> tuple[float, float, float]:
    """The sum of the sides' means, and its bounds."""
    rng, strata = np.random.default_rng(0), _strata(tasks)
    values = np.sum([side.mean(axis=0) for side in sides], axis=0)
    episodes = sum((_resampled_excess(values[each], replicates, rng) for each in strata), np.zeros(replicates))
    episodes /= len(values)

    several = [side for side in sides if len(side) > 1]
    seeds = _seed_errors(several, replicates, rng)
    noise = sum(_noise(side[:, each]) / len(side) for side in several for each in strata) / len(values) ** 2
    # The luck of one run in one episode is in both terms, and must count once.
    shared = np.sqrt(max(0.0, 1 - noise / episodes.var())) if episodes.var() else 0.0
    bounds = np.quantile([seeds + shared * episodes, episodes], [0.025, 0.975], axis=1)

    # Seeds may agree by chance, and episodes may all end alike. So the interval holds that of the episodes
    # alone, and is as wide as Wilson's for no failure.
    mean, least = sum(float(side.sum() / side.size) for side in sides), Z**2 / (len(values) + Z**2)
    return mean, mean + min(float(bounds[0].min()), -least), mean + max(float(bounds[1].max()), least)


def _strata(tasks: np.ndarray) -> list[np.ndarray]:
    """Each task's places. Tasks of one episode show no spread of their own, so they share a stratum."""
    _, numbers, sizes = np.unique(tasks, return_inverse=True, return_counts=True)
    numbers = np.where(sizes[numbers] > 1, numbers, -1)
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]


def _resampled_excess(values: np.ndarray, replicates: int, rng: np.random.Generator) -> np.ndarray:
    """Each resample's sum less the sample's, widened by Bessel's correction."""
    distinct, counts = np.unique(values, return_counts=True)
    size = len(values)
    drawn = rng.multinomial(size, counts / size, replicates)
    return (drawn - counts) @ distinct * np.sqrt(size / max(size - 1, 1))


def _seed_errors(sides: Sequence[np.ndarray], replicates: int, rng: np.random.Generator) -> np.ndarray:
    """Student's t, with Welch's degrees of freedom, times the standard error over seeds."""
    counts = np.array([len(side) for side in sides])
    variances = np.array([side.sum(axis=1).var(ddof=1) / side.shape[1] ** 2 for side in sides]) / counts
    if not variances.any():
        return np.zeros(replicates)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return rng.standard_t(freedom, replicates) * np.sqrt(variances.sum())


def _noise(outcomes: np.ndarray) -> float:
    """The variance that neither seed nor episode explains (two-way ANOVA), summed over these episodes."""
    seeds, size = outcomes.shape
    residuals = outcomes - outcomes.mean(axis=0) - outcomes.mean(axis=1, keepdims=True) + outcomes.mean()
    return float(size * np.square(residuals).sum() / ((seeds - 1) * max(size - 1, 1)))
