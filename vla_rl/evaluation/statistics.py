"""Success rates, mean returns and paired differences between them, each with a 95% interval.

Clusters. The shifts of a suite share their start states, so their episodes are not independent. `clusters` gives each
episode the number of its start state. An interval is then that of fewer, independent episodes: the real number divided
by the design effect (Kish, 1965). Where no start state is shared, it is the usual interval.

Several seeds. Outcomes are `[seeds, episodes]` and `tasks` is `[episodes]`. A bootstrap replicate draws episodes with
replacement within each task, the same ones for every run, so that pairs stay together. Seeds are not resampled: three
would give an interval no wider than their range, and resampling them task by task would ignore that one seed's policy
plays all the tasks. Their spread enters each replicate as a draw from Student's t instead.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

LEVEL = 0.05  # the significance level of every test
Z = NormalDist().inv_cdf(1 - LEVEL / 2)
REPLICATES = 10_000  # of the bootstrap
_MOST_DISTINCT = 1000  # values that a bootstrap resamples. The sum of more is taken to be normal, which saves memory.


@dataclass(frozen=True)
class Score:
    """`success` is a fraction of `episodes`; `ci95` is its 95% interval, which for one run is Wilson's."""

    success: float
    episodes: int
    ci95: tuple[float, float]
    mean_return: float | None = None  # of the simulator's own rewards, if it gives any

    def __str__(self) -> str:
        low, high = self.ci95
        text = f"{self.success:.1%} of {self.episodes} episodes (95% interval {low:.1%} to {high:.1%})"
        return text if self.mean_return is None else f"{text}, mean return {self.mean_return:.4g}"

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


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


@dataclass(frozen=True)
class Mean:
    """The mean over `episodes` of a return, or of a paired difference of returns. One start state has no `ci95`."""

    mean: float
    episodes: int
    ci95: tuple[float, float] | None


def score(successes: Iterable[bool]) -> Score:
    """Return the success rate of independent episodes, with Wilson's interval."""
    flags = list(successes)
    success = sum(flags) / len(flags)
    return Score(success, len(flags), wilson_interval(success, len(flags)))


def score_rows(rows: Sequence[Mapping[str, Any]]) -> Score:
    """Score one stage's lines of `episodes.jsonl`."""
    clusters = number_clusters((row["suite"], row["task"], row["split"], row["index"]) for row in rows)
    found = clustered_score(np.array([row["success"] for row in rows], bool), clusters)
    returns = [row["return"] for row in rows if "return" in row]
    return replace(found, mean_return=float(np.mean(returns))) if returns else found


def wilson_interval(success: float, episodes: float) -> tuple[float, float]:
    """Return Wilson's 95% interval. Unlike SciPy's, it takes an effective `episodes` that is not whole."""
    spread = Z * math.sqrt(Z**2 + 4 * episodes * success * (1 - success))
    low, high = ((2 * episodes * success + Z**2 + sign * spread) / (2 * (episodes + Z**2)) for sign in (-1, 1))
    return 0.0 if success == 0 else float(low), 1.0 if success == 1 else float(high)


def paired_difference(gained: int, lost: int, episodes: int) -> Difference:
    """Compare two runs on the same `episodes`, of which the second alone solved `gained` and the first alone `lost`."""
    from scipy.stats import binom

    p = min(1.0, 2 * float(binom.cdf(min(gained, lost), gained + lost, 0.5)))
    return Difference((gained - lost) / episodes, tango_interval(gained, lost, episodes), gained, lost, p)


def tango_interval(gained: float, lost: float, episodes: float) -> tuple[float, float]:
    """Return Tango's score interval (Statistics in Medicine 17, 1998), which is Wilson's idea applied to pairs."""
    return -_upper_bound(lost, gained, episodes), _upper_bound(gained, lost, episodes)


def chance_of_fall(first: float, first_episodes: int, second: float, second_episodes: int) -> float:
    """Return p of Fisher's exact one-sided test that the second success rate is lower, on separate episodes."""
    from scipy.stats import hypergeom

    earlier, later = round(first * first_episodes), round(second * second_episodes)
    return float(hypergeom.cdf(later, first_episodes + second_episodes, earlier + later, second_episodes))


def holm(ps: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method, so that the chance of any false finding among them is at most the level."""
    adjusted, highest = [1.0] * len(ps), 0.0
    for rank, place in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[place] = highest = max(highest, min(1.0, (len(ps) - rank) * ps[place]))
    return adjusted


def number_clusters(starts: Iterable[Hashable]) -> np.ndarray:
    """Return `[episodes]`: the same number for episodes with the same start state."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(start, len(numbers)) for start in starts])


def clustered_score(successes: np.ndarray, clusters: np.ndarray) -> Score:
    """Return the rate of `successes` `[episodes]`, with an interval that allows for shared start states."""
    plain = score(successes.tolist())
    if (effect := _design_effect(successes.astype(float), clusters)) == 1:
        return plain
    return replace(plain, ci95=wilson_interval(plain.success, plain.episodes / effect))


def clustered_difference(first: np.ndarray, second: np.ndarray, clusters: np.ndarray) -> Difference:
    """Compare two runs' successes `[episodes]`, with an interval and a test that allow for shared start states."""
    changes = second.astype(int) - first
    gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
    plain = paired_difference(gained, lost, len(changes))
    if np.bincount(clusters).max() == 1:
        return plain
    effect = _design_effect(changes.astype(float), clusters)
    interval = tango_interval(gained / effect, lost / effect, len(changes) / effect)
    return replace(plain, ci95=interval, p=_sign_flip_p(np.bincount(clusters, changes).round().astype(int)))


def cluster_means(outcomes: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Reduce `[seeds, episodes]` to `[seeds, clusters]`, weighted so that each seed's mean is unchanged."""
    sums = np.array([np.bincount(clusters, run) for run in outcomes])
    return sums / (len(clusters) / sums.shape[1])


def score_over_seeds(outcomes: np.ndarray, tasks: np.ndarray, replicates: int = REPLICATES) -> Score:
    """Return the success rate of `outcomes` `[seeds, episodes]`, with a bootstrap interval."""
    mean, low, high = _rate_interval([outcomes.astype(float)], tasks, replicates)
    return Score(mean, outcomes.size, (max(low, 0.0), min(high, 1.0)))


def difference_over_seeds(
    first: np.ndarray, second: np.ndarray, tasks: np.ndarray, replicates: int = REPLICATES
) -> Difference:
    """Compare two sides `[seeds, episodes]`. Their seeds are independent, and a single run is a fixed policy."""
    mean, low, high = _rate_interval([-first.astype(float), second.astype(float)], tasks, replicates)
    return Difference(mean, (max(low, -1.0), min(high, 1.0)))


def mean_return(returns: np.ndarray, tasks: np.ndarray, clusters: np.ndarray, first: np.ndarray | None = None) -> Mean:
    """Return the mean of `returns` `[seeds, episodes]` or, given the `first` side's, the paired difference from it.

    `clusters` `[episodes]` numbers the start states, and `tasks` gives the task of each of those. Single runs get
    Student's t interval over the start states, and several seeds get the bootstrap.
    """
    from scipy.stats import t

    sides = [cluster_means(returns, clusters)]
    if first is not None:
        sides.append(-cluster_means(first, clusters))
    values = np.sum([side.mean(axis=0) for side in sides], axis=0)
    mean = float(values.mean())
    if len(values) == 1:
        return Mean(mean, returns.size, None)
    if any(len(side) > 1 for side in sides):
        below, above = _bootstrap_margins(sides, tasks, REPLICATES)
    else:
        above = float(t.ppf(1 - LEVEL / 2, len(values) - 1) * values.std(ddof=1)) / math.sqrt(len(values))
        below = -above
    return Mean(mean, returns.size, (mean + below, mean + above))


def _upper_bound(gained: float, lost: float, episodes: float) -> float:
    """Solve for the upper end of Tango's interval."""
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


def _design_effect(values: np.ndarray, clusters: np.ndarray) -> float:
    """Return the variance of the mean divided by what it would be for independent episodes, but at least 1."""
    sizes, deviations = np.bincount(clusters), values - values.mean()
    if sizes.max() == 1 or not deviations.any():  # episodes that all end alike may as well be copies
        return len(values) / len(sizes)
    return max(1.0, float(np.square(np.bincount(clusters, deviations)).sum() / np.square(deviations).sum()))


def _sign_flip_p(sums: np.ndarray) -> float:
    """Extend McNemar's exact test to clusters: with no effect, either sign of a cluster's net change is as likely."""
    chances = np.ones(1)  # of each total of the sizes whose sign is positive
    for size in np.abs(sums[sums != 0]):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    smaller = min(sums[sums > 0].sum(), -sums[sums < 0].sum())
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def _rate_interval(sides: Sequence[np.ndarray], tasks: np.ndarray, replicates: int) -> tuple[float, float, float]:
    """Return the sum of the sides' success rates, and its lower and upper bounds."""
    mean = sum(float(side.sum() / side.size) for side in sides)
    below, above = _bootstrap_margins(sides, tasks, replicates)
    # Episodes may all end alike, so the interval is at least as wide as Wilson's for no failure.
    least = Z**2 / (len(tasks) + Z**2)
    return mean, mean + min(below, -least), mean + max(above, least)


def _bootstrap_margins(sides: Sequence[np.ndarray], tasks: np.ndarray, replicates: int) -> tuple[float, float]:
    """Return how far the interval reaches below (a negative number) and above the sum of the sides' means."""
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
    # Seeds may agree by chance, so the interval also covers that of the episodes alone.
    return float(bounds[0].min()), float(bounds[1].max())


def _strata(tasks: np.ndarray) -> list[np.ndarray]:
    """Return the episode indices of each task. Tasks of one episode show no spread, so they share a stratum."""
    _, numbers, sizes = np.unique(tasks, return_inverse=True, return_counts=True)
    numbers = np.where(sizes[numbers] > 1, numbers, -1)
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]


def _resampled_excess(values: np.ndarray, replicates: int, rng: np.random.Generator) -> np.ndarray:
    """Return each resample's sum minus the sample's, widened by Bessel's correction."""
    distinct, counts = np.unique(values, return_counts=True)
    size = len(values)
    if len(distinct) > _MOST_DISTINCT:
        return rng.normal(0, math.sqrt(size * values.var(ddof=1)), replicates)
    drawn = rng.multinomial(size, counts / size, replicates)
    return (drawn - counts) @ distinct * np.sqrt(size / max(size - 1, 1))


def _seed_errors(sides: Sequence[np.ndarray], replicates: int, rng: np.random.Generator) -> np.ndarray:
    """Draw from Student's t with Welch's degrees of freedom, times the standard error over seeds."""
    counts = np.array([len(side) for side in sides])
    variances = np.array([side.sum(axis=1).var(ddof=1) / side.shape[1] ** 2 for side in sides]) / counts
    if not variances.any():
        return np.zeros(replicates)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return rng.standard_t(freedom, replicates) * np.sqrt(variances.sum())


def _noise(outcomes: np.ndarray) -> float:
    """Return the variance that neither seed nor episode explains (two-way ANOVA), summed over these episodes."""
    seeds, size = outcomes.shape
    residuals = outcomes - outcomes.mean(axis=0) - outcomes.mean(axis=1, keepdims=True) + outcomes.mean()
    return float(size * np.square(residuals).sum() / ((seeds - 1) * max(size - 1, 1)))
