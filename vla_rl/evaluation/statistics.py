"""Success rates with their uncertainty."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    """`success` is a fraction of `episodes`; `ci95` is its 95% Wilson interval."""

    success: float
    episodes: int
    ci95: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.ci95
        return f"{self.success:.1%} of {self.episodes} episodes (95% interval {low:.1%} to {high:.1%})"


def score(successes: Iterable[bool]) -> Score:
    from scipy.stats import binomtest

    flags = list(successes)
    interval = binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
    return Score(sum(flags) / len(flags), len(flags), (float(interval.low), float(interval.high)))
