"""Success rates, and paired differences between them, with their uncertainty."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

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
