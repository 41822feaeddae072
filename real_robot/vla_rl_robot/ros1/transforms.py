"""Poses to and from libfranka's transforms: 4×4 matrices, column by column."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vla_rl_robot.safety.geometry import length, rotate


def transform_of(pose: np.ndarray) -> list[float]:
    columns = np.eye(4)
    columns[:3, :3], columns[3, :3] = [rotate(pose[3:], axis) for axis in np.eye(3)], pose[:3]
    return columns.ravel().tolist()


def matrix_from(transform: Sequence[float]) -> np.ndarray:
    return np.reshape(transform, (4, 4)).T


def pose_from(transform: Sequence[float]) -> np.ndarray:
    """`[7]`. What is no rigid transform gives NaN, which the safety layer refuses."""
    matrix = matrix_from(transform)
    turn = matrix[:3, :3]
    if not (np.abs(turn @ turn.T - np.eye(3)).max() < 0.01 and np.linalg.det(turn) > 0):
        return np.full(7, np.nan)
    # Each row of 4 q qᵀ is a multiple of q. The longest loses the least to rounding.
    outer, trace = np.empty((4, 4)), np.trace(turn)
    outer[:3, :3] = turn + turn.T + (1 - trace) * np.eye(3)
    outer[3] = outer[:, 3] = *(turn - turn.T)[(2, 0, 1), (1, 2, 0)], 1 + trace
    row = outer[outer.diagonal().argmax()]
    return np.concatenate((matrix[:3, 3], row / length(row)))
