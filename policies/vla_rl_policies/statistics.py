"""Normalisation statistics: measuring them on demonstrations, and judging whether a checkpoint's still fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import AXIS_ANGLE, Conventions, EnvSpec
from vla_rl.policy import Motion

QUANTILES = {"min": 0.0, "q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99, "max": 1.0}
RANGES = (("min", "max"), ("q01", "q99"), ("q10", "q90"))

LEAST_ACTION_SPREAD = 1e-4  # a constant action stays at its value, whatever the head gives
LEAST_STATE_SPREAD = 1e-2  # a centimetre or half a degree: a state that was constant may move later
FARTHEST = 10.0
"""No normalised demonstration lies farther from zero: statistics that would put one there are measured again."""

_REACH = 5.0  # new statistics put the extremes no farther than this
_SHIFT = 3.0  # a coordinate that is mostly beyond this has moved
_CLAMPED_SHARE = 0.05  # the 1% and 99% quantiles clamp 2% of their own data
_CLAMPED_REACH = 4.0  # times the bound
_TOO_WIDE = 50.0  # times the spread that would be measured
_RESOLUTION = 1e-6  # of a value: about ten steps of float32
_SLACK = 1.001


@dataclass(frozen=True)
class Samples:
    """The demonstrated actions or states, and what the model can take of them once they are normalised."""

    what: str  # "action" or "state"
    names: Sequence[str]  # of the coordinates
    values: np.ndarray  # float64 [N, D]
    least_spread: float
    bound: float = math.inf  # the model clamps normalised values to ± this

    @classmethod
    def of_actions(cls, parts: Sequence[np.ndarray], conventions: Conventions, bound: float = math.inf) -> "Samples":
        values = np.concatenate(parts).astype(np.float64)
        return cls("action", conventions.action.names, values, LEAST_ACTION_SPREAD, bound)

    @classmethod
    def of_states(
        cls, motions: Sequence[Motion], conventions: Conventions, spec: EnvSpec, bound: float = math.inf
    ) -> "Samples":
        sizes = {field: 3 if field == AXIS_ANGLE else spec.state[field] for field in conventions.state}
        names = [f"{field}.{index}" for field, size in sizes.items() for index in range(size)]
        values = np.concatenate([conventions.state_vector(motion.observation) for motion in motions])
        return cls("state", names, values.astype(np.float64), LEAST_STATE_SPREAD, bound)

    def measure(self) -> dict[str, np.ndarray]:
        """`mean`, `std` and `QUANTILES`, each `[D]`. Whichever pair normalises, the results stay within bounds.

        A coordinate that is used in under 1% of the rows has q01 = q99, so there both become the extremes.
        """
        found = dict(zip(QUANTILES, np.quantile(self.values, list(QUANTILES.values()), axis=0), strict=True))
        least, most, mean = found["min"], found["max"], self.values.mean(axis=0)
        floor, reach = self._floor(), min(self.bound, _REACH)
        for first, second in RANGES:
            low, high = found[first], found[second]
            narrow = _distance(least, most, (low + high) / 2) > reach * (high - low) / 2
            low, high = np.where(narrow, least, low), np.where(narrow, most, high)
            widening = np.maximum(floor - (high - low) / 2, 0)
            found[first], found[second] = low - widening, high + widening
        spreads = (self.values.std(axis=0), _distance(least, most, mean) / reach, floor)
        return found | {"mean": mean, "std": np.max(spreads, axis=0)}

    def misfits(self, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """bool `[D]`: the coordinates that `(value - centre) / scale` would make unlearnable."""
        distances = self._distances(centre, scale)
        too_far = distances.max(axis=0) > min(FARTHEST, _CLAMPED_REACH * self.bound)
        shifted = np.median(distances, axis=0) > _SHIFT
        clamped = self.clamped(centre, scale).mean(axis=0) > _CLAMPED_SHARE
        spread = self.values.std(axis=0)
        too_wide = (spread > self._floor()) & (scale > _TOO_WIDE * self.measure()["std"])
        return too_far | shifted | clamped | too_wide

    def clamped(self, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """bool `[N, D]`: the values that normalise beyond the bound."""
        return self._distances(centre, scale) > _SLACK * self.bound

    def caveats(self, centre: np.ndarray, scale: np.ndarray) -> tuple[str, ...]:
        """What becomes of these stored statistics: some are measured again, and the others may clamp a little."""
        misfits, caveats = self.misfits(centre, scale), []
        if misfits.any():
            caveats.append(
                f"The checkpoint's statistics do not fit the demonstrations in {self._list(misfits)}, so there they "
                "were measured again. The policy has to learn those coordinates anew."
            )
        beyond = self.clamped(centre, scale) & ~misfits
        if beyond.any():
            caveats.append(
                f"In {beyond.any(axis=1).sum()} of {len(beyond)} rows, the demonstrations are clamped to the range of "
                f"the checkpoint's statistics, in {self._list(beyond.any(axis=0))}. policy.new_robot=true measures "
                "them again."
            )
        return tuple(caveats)

    def outliers(self) -> tuple[str, ...]:
        """A caveat if a few rows decide the scale of a coordinate that also varies without them."""
        least, low, high, most = np.quantile(self.values, [0, 0.01, 0.99, 1], axis=0)
        decided = (high - low > 2 * self._floor()) & (most - least > _TOO_WIDE * (high - low))
        if not decided.any():
            return ()
        return (
            f"A few rows lie far from all others in {self._list(decided)}, and the statistics span them. If they are "
            "faults of the recording, remove those episodes: they make the other rows coarse.",
        )

    def _floor(self) -> np.ndarray:
        return np.maximum(self.least_spread, _RESOLUTION * np.abs(self.values).max(axis=0))

    def _distances(self, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Normalised, without what the rounding of stored statistics accounts for."""
        offsets = np.maximum(np.abs(self.values - centre) - _RESOLUTION * np.abs(centre), 0)
        return offsets / np.maximum(scale, np.finfo(np.float32).tiny)

    def _list(self, chosen: np.ndarray) -> str:
        return f"the {self.what}'s " + ", ".join(self.names[index] for index in np.flatnonzero(chosen).tolist())


def _distance(least: np.ndarray, most: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.maximum(most - centre, centre - least)
