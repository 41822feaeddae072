"""Cholesky's method on diagonal blocks of small matrices, without LAPACK's overhead."""

import numpy as np

from vla_rl_sims.numba_cache import cached_jit

_LEAST_PIVOT = 1e-4  # of its diagonal entry; below it, an inverse and a pseudo-inverse begin to differ


@cached_jit(error_model="numpy")
def factor(matrix: np.ndarray, first: int, last: int, lower: np.ndarray) -> bool:
    """Cholesky's factor of a diagonal block, read from its lower triangle. False if it is nearly singular."""
    sound = True
    for i in range(first, last):
        for j in range(first, i + 1):
            rest = matrix[i, j]
            for k in range(first, j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
        sound &= lower[i, i] ** 2 > _LEAST_PIVOT * matrix[i, i]
    return sound


@cached_jit(error_model="numpy")
def forward(lower: np.ndarray, first: int, last: int, vector: np.ndarray) -> None:
    for i in range(first, last):
        for k in range(first, i):
            vector[i] -= lower[i, k] * vector[k]
        vector[i] /= lower[i, i]


@cached_jit(error_model="numpy")
def backward(lower: np.ndarray, first: int, last: int, vector: np.ndarray) -> None:
    for i in range(last - 1, first - 1, -1):
        for k in range(i + 1, last):
            vector[i] -= lower[k, i] * vector[k]
        vector[i] /= lower[i, i]
