"""LeRobot's statistics of an episode, and those of a growing dataset in bounded time and memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.arange(256) / 255
_SAMPLED_ROWS = 5000


class RunningStatistics:
    """All are exact, but for the numbers' quantiles, which come from a uniform sample once there are many rows."""

    def __init__(self) -> None:
        self.rows = 0
        self._histograms: dict[str, np.ndarray] = {}

    def add(self, numbers: Mapping[str, np.ndarray], histograms: Mapping[str, np.ndarray]) -> None:
        """Count an episode's columns, each `[T]` or `[T, n]`, and each camera's `histogram`."""
        columns = {key: values.reshape(len(values), -1) for key, values in numbers.items()}
        rows = _finite(np.concatenate(list(columns.values()), axis=1, dtype=np.float64))
        if not self.rows:
            self._widths = {key: values.shape[1] for key, values in columns.items()}
            self._min = self._max = self._mean = rows[0]
            self._squares, self._sample, self._lots = np.zeros(rows.shape[1]), rows[:0], np.zeros(0)
        self._min, self._max = np.minimum(self._min, rows.min(axis=0)), np.maximum(self._max, rows.max(axis=0))
        # Chan et al., 1979: the squared deviations of two groups, joined.
        shift, share = rows.mean(axis=0) - self._mean, len(rows) / (self.rows + len(rows))
        self._squares = self._squares + len(rows) * rows.var(axis=0) + shift**2 * self.rows * share
        self._mean = self._mean + shift * share
        # Every row draws a lot, and the lowest are kept.
        lots = np.concatenate([self._lots, np.random.default_rng(self.rows).random(len(rows))])
        kept = np.argsort(lots, kind="stable")[:_SAMPLED_ROWS]
        self._sample, self._lots = np.concatenate([self._sample, rows])[kept], lots[kept]
        self.rows += len(rows)
        for key, counts in histograms.items():
            self._histograms[key] = self._histograms.get(key, 0) + counts

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `meta/stats.json`."""
        exact = {"min": self._min, "max": self._max, "mean": self._mean, "std": np.sqrt(self._squares / self.rows)}
        joint = number_statistics(self._sample) | {name: values.tolist() for name, values in exact.items()}
        found, start = {}, 0
        for key, width in self._widths.items():
            found[key] = {name: values[start : start + width] for name, values in joint.items()} | {
                "count": [self.rows]
            }
            start += width
        return found | {key: picture_statistics(counts, self.rows) for key, counts in self._histograms.items()}


def _finite(values: np.ndarray) -> np.ndarray:
    """JSON has no NaN, which marks a reward that an episode lacks."""
    return np.where(np.isfinite(values), values, 0.0)


def number_statistics(values: np.ndarray) -> dict[str, Any]:
    """Return LeRobot's statistics of `values` `[T]` or `[T, n]`."""
    # One sort of contiguous rows is several times faster than `np.quantile`, and a recording does this per episode.
    rows = np.array(_finite(values).reshape(len(values), -1).T, np.float64, order="C")
    rows.sort()
    found = {"min": rows[:, 0], "max": rows[:, -1], "mean": rows.mean(1), "std": rows.std(1)}
    for name, share in _QUANTILES.items():
        below, part = divmod(share * (len(values) - 1), 1)
        found[name] = (1 - part) * rows[:, int(below)] + part * rows[:, int(below) + (part > 0)]
    return {name: each.tolist() for name, each in found.items()} | {"count": [len(values)]}


def histogram(frames: np.ndarray) -> np.ndarray:
    """Count the values `[3, 256]` in uint8 `[T, H, W, 3]`. Counts add up over episodes, so no image need be kept."""
    return np.sum([[np.bincount(frame[..., c].ravel(), minlength=256) for c in range(3)] for frame in frames], axis=0)


def picture_statistics(counts: np.ndarray, frames: int) -> dict[str, Any]:
    """Return LeRobot's statistics from a `histogram`: per channel, from 0 to 1, shaped `[3, 1, 1]`."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    mean = shares @ _LEVELS
    found = {
        "min": np.where(counts > 0, _LEVELS, 1.0).min(axis=1),
        "max": np.where(counts > 0, _LEVELS, 0.0).max(axis=1),
        "mean": mean,
        "std": np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1)),
        **{name: _LEVELS[(shares.cumsum(axis=1) >= share).argmax(axis=1)] for name, share in _QUANTILES.items()},
    }
    return {name: each.reshape(3, 1, 1).tolist() for name, each in found.items()} | {"count": [frames]}
