"""An arm's step response and a camera's delay, from samples."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter

_GRID_S = 0.002
_LONGEST_S = 2.0  # dead time or time constant
_CAMERA_DELAYS_S = np.arange(-0.3, 1.5, 0.005)
_DEGREE = 4  # of a pixel's brightness in the arm's displacement
_LIVELIEST = 0.1  # the share of pixels that is fitted
_CONTRAST = 0.5  # the right delay leaves at most this share of what a wrong one leaves unexplained


@dataclass(frozen=True)
class StepResponse:
    """A first-order lag with dead time, `exp(-dead_time s) / (1 + time_constant s)`."""

    dead_time_s: float
    time_constant_s: float


def fit_step(
    commanded_at: np.ndarray, commanded: np.ndarray, measured_at: np.ndarray, measured: np.ndarray
) -> StepResponse:
    """All are `[samples]`, and both signals begin at rest at zero.

    The input is the command as the safety layer shaped it, so its speed limit is not taken for the arm's lag. The
    gain is free, since friction stops an arm short.
    """
    grid = np.arange(commanded_at[0], commanded_at[-1] + _GRID_S, _GRID_S)
    command = np.interp(grid, commanded_at, commanded)

    def misfit(times: np.ndarray) -> np.ndarray:
        dead_time, time_constant = times
        kept = np.exp(-_GRID_S / time_constant)
        model = np.interp(measured_at - dead_time, grid, lfilter([1 - kept], [1, -kept], command))
        gain = model @ measured / max(model @ model, 1e-18)
        return (gain * model - measured) / np.abs(commanded).max()

    starts = [np.array([dead_time, 0.1]) for dead_time in np.arange(0.01, _LONGEST_S, 0.05)]
    start = min(starts, key=lambda each: np.square(misfit(each)).sum())
    fitted = least_squares(misfit, start, bounds=([0, _GRID_S], [_LONGEST_S, _LONGEST_S]), x_scale=0.1).x
    return StepResponse(*map(float, fitted))


def fit_camera_delay(
    stamps: np.ndarray, pictures: np.ndarray, measured_at: np.ndarray, displacement: np.ndarray
) -> float | None:
    """By how many seconds pictures are older than their stamps. None if they do not show the arm's motion.

    The arm goes out and back along one axis at a time. Only with the right delay does a position look the same on
    both ways, whatever the camera sees and wherever it is mounted. So each pixel is fitted by a polynomial in the
    delayed displacement, and the delay with the least residual wins.

    Args:
        stamps: `[frames]`
        pictures: `[frames, pixels]`
        measured_at: `[samples]`
        displacement: `[samples, axes]`, of about unit size
    """
    if len(stamps) < 4 * _DEGREE * displacement.shape[1]:
        return None
    drift = np.vander(np.linspace(-1, 1, len(stamps)), 3)  # of the light, or of an automatic exposure
    pictures = _unexplained(drift, pictures.astype(float))
    liveliest = np.argsort(pictures.var(axis=0))[-round(_LIVELIEST * pictures.shape[1]) :]
    pictures = pictures[:, liveliest]

    def residual(delay: float) -> float:
        seen = np.column_stack([np.interp(stamps - delay, measured_at, axis) for axis in displacement.T])
        powers = [seen**power for power in range(1, _DEGREE + 1)]
        return float(np.square(_unexplained(np.column_stack((drift, *powers)), pictures)).sum())

    residuals = np.array([residual(delay) for delay in _CAMERA_DELAYS_S])
    best = int(residuals.argmin())
    clear = residuals[best] < _CONTRAST * np.median(residuals) and pictures.std() > 0.1  # of 255 levels
    return float(_CAMERA_DELAYS_S[best]) if clear and 0 < best < len(residuals) - 1 else None


def _unexplained(regressors: np.ndarray, values: np.ndarray) -> np.ndarray:
    basis = np.linalg.qr(regressors)[0]
    return values - basis @ (basis.T @ values)
