import numpy as np
import pytest

from vla_rl_robot.calibration import fit_camera_delay, fit_step


@pytest.mark.parametrize(("dead_time", "time_constant"), [(0.02, 0.03), (0.1, 0.2), (0.7, 0.1)])
def test_a_lag_is_found_from_noisy_samples_of_a_ramp_that_friction_cuts_short(dead_time, time_constant):
    def ramp_response(time):
        time = np.maximum(time - dead_time, 0)
        return time - time_constant * (1 - np.exp(-time / time_constant))

    commanded_at, measured_at = np.arange(0, 2.5, 0.01), np.arange(0.003, 2.5, 0.03)
    measured = 0.7 * 0.1 * (ramp_response(measured_at) - ramp_response(measured_at - 0.2))
    measured += np.random.default_rng(0).normal(0, 5e-5, len(measured))
    fit = fit_step(commanded_at, 0.1 * np.minimum(commanded_at, 0.2), measured_at, measured)
    assert (fit.dead_time_s, fit.time_constant_s) == pytest.approx((dead_time, time_constant), abs=0.005)


def displacement(times):
    """Out and back on each of three axes."""
    return np.column_stack(
        [np.interp(times, np.array([1, 1.4, 2.5, 2.9]) + 3 * axis, [0, 1, 1, 0]) for axis in range(3)]
    )


def film(delay, contrast=40.0, drift=0.0, noise=2.0, passer_by=0.0):
    """A texture, of which a twentieth moves with the arm."""
    random, stamps, times = np.random.default_rng(0), np.arange(0, 11, 1 / 30), np.arange(0, 11, 0.01)
    waves = np.sin(displacement(stamps - delay) @ random.normal(0, 1.5, (3, 400)) + random.uniform(0, 6, 400))
    pictures = 100 + contrast * waves * (np.arange(400) < 20) + drift * stamps[:, None]
    pictures += passer_by * np.sin(stamps[:, None] * random.uniform(1, 9, 400))
    return stamps, pictures + random.normal(0, noise, pictures.shape), times, displacement(times)


@pytest.mark.parametrize("delay", [0.0, 0.085, 0.9])
def test_a_camera_s_delay_is_found_through_noise_and_a_drifting_exposure(delay):
    assert fit_camera_delay(*film(delay, drift=3.0)) == pytest.approx(delay, abs=0.005)


@pytest.mark.parametrize(
    "pictures",
    [{"contrast": 0}, {"contrast": 0, "noise": 0}, {"contrast": 0, "drift": 5}, {"contrast": 0, "passer_by": 30}],
)
def test_a_camera_that_does_not_see_the_arm_has_no_delay(pictures):
    assert fit_camera_delay(*film(0.1, **pictures)) is None
