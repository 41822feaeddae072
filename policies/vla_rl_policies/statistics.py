"""Normalisation statistics: measuring them on demonstrations, and checking whether a checkpoint's still fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import AXIS_ANGLE, Conventions, EnvSpec
from vla_rl.policy import Motion

QUANTILES = {"min": 0.0, "q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99, "max": 1.0}
RANGES = (("min", "max"), ("q01", "q99"), ("q10", "q90"))

MIN_ACTION_SPREAD = 1e-4  # a constant action stays at its value, whatever the head gives
MIN_STATE_SPREAD = 1e-2  # a centimetre or half a degree: a state that was constant may move later
MAX_NORMALISED = 10.0
"""No normalised demonstration lies farther from zero: statistics that would put one there are measured again."""

_MAX_NEW_EXTREME = 5.0  # new statistics normalise every value to within ± this
_MAX_MEDIAN = 3.0  # a coordinate whose normalised values are mostly beyond ± this has shifted
_MAX_CLAMPED_FRACTION = 0.05  # the 1% and 99% quantiles clamp 2% of their own data
_MAX_OVERSHOOT = 4.0  # how far a value may lie beyond what the model takes, as a multiple of that bound
_TOO_WIDE = 50.0  # a stored scale is too wide at this multiple of the measured one
_RESOLUTION = 1e-6  # relative to a value: about ten steps of float32
_SLACK = 1.001  # so that a value exactly at the bound does not count as clamped


@dataclass(frozen=True)
class FeatureSamples:
    """All the actions, or all the states, of a set of demonstrations."""

    what: str  # "action" or "state"
    names: Sequence[str]  # of the coordinates
    values: np.ndarray  # float64 [N, D]
    min_spread: float
    bound: float = math.inf  # the model clamps normalised values to ± this

    @classmethod
    def of_actions(
        cls, parts: Sequence[np.ndarray], conventions: Conventions, bound: float = math.inf
    ) -> "FeatureSamples":
        values = np.concatenate(parts).astype(np.float64)
        return cls("action", conventions.action.names, values, MIN_ACTION_SPREAD, bound)

    @classmethod
    def of_states(
        cls, motions: Sequence[Motion], conventions: Conventions, spec: EnvSpec, bound: float = math.inf
    ) -> "FeatureSamples":
        sizes = {field: 3 if field == AXIS_ANGLE else spec.state[field] for field in conventions.state}
        names = [f"{field}.{index}" for field, size in sizes.items() for index in range(size)]
        values = np.concatenate([conventions.state_vector(motion.observation) for motion in motions])
        return cls("state", names, values.astype(np.float64), MIN_STATE_SPREAD, bound)

    def measure(self) -> dict[str, np.ndarray]:
        """Return `mean`, `std` and the `QUANTILES`, each `[D]`, widened so that normalised values stay in bounds.

        A coordinate that is used in under 1% of the rows has q01 = q99, so its extremes replace both.
        """
        found = dict(zip(QUANTILES, np.quantile(self.values, list(QUANTILES.values()), axis=0), strict=True))
        lowest, highest, mean = found["min"], found["max"], self.values.mean(axis=0)
        floor, reach = self._min_scale(), min(self.bound, _MAX_NEW_EXTREME)
        for first, second in RANGES:
            low, high = found[first], found[second]
            narrow = _distance(lowest, highest, (low + high) / 2) > reach * (high - low) / 2
            low, high = np.where(narrow, lowest, low), np.where(narrow, highest, high)
            widening = np.maximum(floor - (high - low) / 2, 0)
            found[first], found[second] = low - widening, high + widening
        spreads = (self.values.std(axis=0), _distance(lowest, highest, mean) / reach, floor)
        return found | {"mean": mean, "std": np.max(spreads, axis=0)}

    def misfits(self, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """bool `[D]`: the coordinates that could not be learnt if normalised as `(value - centre) / scale`."""
        distances = self._distances(centre, scale)
        too_far = distances.max(axis=0) > min(MAX_NORMALISED, _MAX_OVERSHOOT * self.bound)
        shifted = np.median(distances, axis=0) > _MAX_MEDIAN
        clamped = self.clamped(centre, scale).mean(axis=0) > _MAX_CLAMPED_FRACTION
        spread = self.values.std(axis=0)
        too_wide = (spread > self._min_scale()) & (scale > _TOO_WIDE * self.measure()["std"])
        return too_far | shifted | clamped | too_wide

    def clamped(self, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """bool `[N, D]`: the values that normalise beyond the bound."""
        return self._distances(centre, scale) > _SLACK * self.bound

    def caveats(self, centre: np.ndarray, scale: np.ndarray) -> tuple[str, ...]:
        """Caveats about stored statistics: which coordinates are measured again, and which others are clamped."""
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
        """A caveat if a few outlying rows set the scale of a coordinate that also varies without them."""
        lowest, low, high, highest = np.quantile(self.values, [0, 0.01, 0.99, 1], axis=0)
        decided = (high - low > 2 * self._min_scale()) & (highest - lowest > _TOO_WIDE * (high - low))
        if not decided.any():
            return ()
        return (
            f"A few rows lie far from all others in {self._list(decided)}, and the statistics span them. If they are "
            "faults of the recording, remove those episodes: they make the other rows coarse.",
        )

    def _min_scale(self) -> np.ndarray:
        return np.maximum(self.min_spread, _RESOLUTION * np.abs(self.values).max(axis=0))

    def _distances(self, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The absolute normalised values `[N, D]`, less the rounding error of the stored statistics."""
        offsets = np.maximum(np.abs(self.values - centre) - _RESOLUTION * np.abs(centre), 0)
        return offsets / np.maximum(scale, np.finfo(np.float32).tiny)

    def _list(self, chosen: np.ndarray) -> str:
        return f"the {self.what}'s " + ", ".join(self.names[index] for index in np.flatnonzero(chosen).tolist())


def _distance(lowest: np.ndarray, highest: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.maximum(highest - centre, centre - lowest)
