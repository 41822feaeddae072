"""A Bayesian search for a few numbers that hold for a whole episode, from whether each episode succeeded.

    logit P(success) = a + Σ_i (w_i·x_i − h_i·x_i²)

The numbers x are in units of the deviation with which they are first explored, and x = 0 is the base policy. The
posterior is Laplace's approximation (Bishop, 2006, section 4.5).
"""

from dataclasses import dataclass

import numpy as np

LIMIT = 4.0  # on each number
_GRID = np.linspace(-LIMIT, LIMIT, 81)
_SWEEPS, _NEWTON_STEPS = 3, 12
# With fewer episodes than this, a proof takes more deviations, as in O'Brien and Fleming's boundary: a gain that
# seems certain so early is a large one, and so is the step that chance would have led to.
_EARLY_EPISODES = 80
_SPREADS = (0.5, 1.5)
# Priors. The curvature's says that a large change is likelier to do harm than good.
_LEVEL_STD, _SLOPE_STD = 2.5, 1.0
_CURVATURE, _CURVATURE_STD, _LEAST_CURVATURE = 0.2, 0.2, 0.05


@dataclass(frozen=True)
class SuccessModel:
    mean: np.ndarray  # [1 + 2P]: a, w and h
    covariance: np.ndarray
    episodes: int

    @classmethod
    def fit(cls, points: np.ndarray, successes: np.ndarray) -> "SuccessModel":
        """To N episodes, which were played at `points` `[N, P]`."""
        size, features = points.shape[1], _features(points)
        prior = np.array([0.0] * (1 + size) + [_CURVATURE] * size)
        precision = np.diag(np.array([_LEVEL_STD] + [_SLOPE_STD] * size + [_CURVATURE_STD] * size) ** -2.0)

        def cost(weights: np.ndarray) -> float:
            logits, change = features @ weights, weights - prior
            return float((np.logaddexp(0, logits) - successes * logits).sum() + change @ precision @ change / 2)

        mean = prior
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(features @ mean)
            hessian = precision + features.T @ (features * (chances * (1 - chances))[:, None])
            step = np.linalg.solve(hessian, features.T @ (successes - chances) - precision @ (mean - prior))
            mean = min((mean + step / 2**halvings for halvings in range(6)), key=cost)
        mean[1 + size :] = mean[1 + size :].clip(min=_LEAST_CURVATURE)
        return cls(mean, np.linalg.inv(hessian), len(points))

    def best(self, caution: float) -> np.ndarray:
        """The point `[P]` with the most gain over the base, less `caution` deviations of it. Zero if none has any."""
        point = np.zeros(len(self.mean) // 2)
        for index in list(range(len(point))) * _SWEEPS:
            candidates = np.tile(point, (len(_GRID), 1))
            candidates[:, index] = _GRID
            gains, spreads = self._gains(candidates)
            point = candidates[np.argmax(gains - caution * spreads)]
        return point

    def proven(self, deviations: float) -> np.ndarray:
        """A good point whose gain over the base exceeds so many `deviations` of it, or else zero."""
        proof = deviations * np.sqrt(max(_EARLY_EPISODES / max(self.episodes, 1), 1.0))
        for caution in (1.0, proof):
            gain, spread = self._gains((point := self.best(caution))[None])
            if gain[0] > proof * spread[0]:
                return point
        return np.zeros_like(point)

    def spread(self) -> np.ndarray:
        """`[P]`: deviations to explore with, which cost about the same success along each number."""
        return np.sqrt(_CURVATURE / self.mean[1 + len(self.mean) // 2 :]).clip(*_SPREADS)

    def success(self, point: np.ndarray) -> float:
        """The rate that it expects there."""
        return float(_sigmoid(_features(point[None]) @ self.mean)[0])

    def _gains(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation `[N]` of each point's logit, less the base's."""
        changes = _features(points)[:, 1:]
        return changes @ self.mean[1:], np.sqrt(((changes @ self.covariance[1:, 1:]) * changes).sum(axis=1))


def _features(points: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(points)), points, -(points**2)])


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
