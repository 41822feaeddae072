"""`vla-rl calibrate` on a Franka: drive small test motions, fit the responses, and derive settings from them."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter

from vla_rl.contracts import Calibration, InputError, RunError
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.env import FrankaEnv
from vla_rl_robot.images import frame_to_image
from vla_rl_robot.safety import Space
from vla_rl_robot.safety.geometry import ToolKinematics
from vla_rl_robot.settings import FrankaSettings

T = TypeVar("T", bound=FrankaSettings)

_OTHER_TOOL_M = 0.01

_POLL_S = 0.01
_JOINTS = [0, 1, 3]  # the base, the shoulder and the elbow
_ARM_M = 0.5  # metres of tool motion that a radian of these joints counts as
_OUTSIDE_M = 0.005  # how far outside the box a soft arm may hang
_PAUSE_S = 1.0  # before the first step and after the last
_STILL_M, _STILL_S = 0.0002, 0.5  # a step is over once the arm has moved so little for so long
_STEP_TIMEOUT_S = 5.0  # or at the latest this long after the command has arrived
_FOLLOWED = 0.25  # the least share of a step that the arm must cover
_TOUCH_N = 5.0  # friction and the model's errors change the estimate by less over a few centimetres
_PICTURE = 32, 32  # so coarse that a step moves the image by a pixel or two

_GRID_S = 0.002
_MAX_LAG_S = 2.0  # dead time or time constant
_CAMERA_DELAYS_S = np.arange(-0.3, 1.5, 0.005)
_DEGREE = 4  # of a pixel's brightness in the arm's displacement
_FITTED_PIXELS = 0.1  # the share of pixels that is fitted
_CONTRAST = 0.5  # the right delay leaves at most this share of what a wrong one leaves unexplained

_GRAVITY = 9.81
_LOAD_KG = 0.2  # less is within the error of a Franka's estimate
_SETTLING = 4  # time constants, for 98% of a step
_LONGEST_SIMULATED_S = 1.0


def calibrate(config: FrankaSettings, step_m: float) -> Calibration:
    """Open the robot, measure it by steps of `step_m` metres, and return the settings and findings."""
    with for_calibration(config).open() as robot:
        assert isinstance(robot, FrankaEnv)
        measured = measure(config, robot.client, step_m)
    return advise(config, measured)


def for_calibration(config: T) -> T:
    """Return the settings to calibrate with: the same limits, but none of the values that are to be measured."""
    if config.safety.dry_run:
        raise InputError("A calibration measures how the arm moves. Leave out robot.safety.dry_run.")
    cameras = {
        role: {**camera, "delay_s": 0.0} if isinstance(camera, dict) else camera
        for role, camera in config.cameras.items()
    }
    return replace(
        config,
        cameras=cameras,
        safety=replace(config.safety, tool_offset=None, tare=None),
        action=replace(config.action, mode="delta") if config.action.mode == "velocity" else config.action,
        instruction=config.instruction or "calibrate",
    )


def measure(config: FrankaSettings, client: BridgeClient, step_m: float) -> Measurements:
    """Wait for arming and the operator's "go", drive the test motions, and fit them.

    `config` is the user's, and `client` belongs to a robot that was opened with `for_calibration(config)`.
    """
    motions = _TestMotions(config, client, step_m)
    motions.plan(client.status())  # what cannot work is refused before anybody arms
    client.arm()
    client.bridge.tell("set_phase", "task")
    status = client.status()
    assert status.state is not None
    steps, offset = motions.plan(status), ToolKinematics(status.state).offset
    tool, moves = _describe_tool(offset, config), motions.describe(steps)
    announcement = f"{tool} Next, {moves}. Stand clear, and out of the cameras' view."
    if config.unattended:
        client.announce(announcement)
    elif not client.wait_for_go(announcement):
        raise RunError(f"The arm was held, so nothing was measured. {client.status().fault} Calibrate again.")
    return _fit_measurements(motions.run(steps), offset, step_m)


@dataclass(frozen=True, eq=False)
class Measurements:
    response: StepResponse  # the median of the steps
    steady_error_m: float  # the most by which a step fell short or overshot
    tool_offset: np.ndarray  # [3]: from the flange, on its axes
    force: np.ndarray | None  # [3]: untared, of the free arm at rest
    cameras: dict[str, CameraTiming]


@dataclass(frozen=True)
class CameraTiming:
    delay_s: float | None  # the delay that its stamps hide; None if it did not see the motion
    age_s: float  # the mean age of its newest frame, by the stamps
    oldest_s: float  # the largest such age


@dataclass(frozen=True)
class StepResponse:
    """A first-order lag with dead time, `exp(-dead_time s) / (1 + time_constant s)`."""

    dead_time_s: float
    time_constant_s: float


class _TestMotions:
    """Steps out and back along x, y and z, or with three joints, from wherever the arm stands."""

    def __init__(self, config: FrankaSettings, client: BridgeClient, step_m: float) -> None:
        self._config, self._client, self._step_m = config, client, step_m
        self._cartesian = config.action.commanded is Space.POSE
        self._axes, self._metres = ([0, 1, 2], 1.0) if self._cartesian else (_JOINTS, _ARM_M)
        self._cameras = {role: replace(camera, fit="pad") for role, camera in config.sources().items()}
        self._recording, self._forces = _MotionLog(), list[np.ndarray]()

    def plan(self, status: BridgeStatus) -> np.ndarray:
        """Return each axis's step `[3]` in its own unit: upwards if there is room, and otherwise towards more room."""
        assert status.state is not None
        safety, position = self._config.safety, status.state.pose[:3]
        box_low, box_high = (np.array(corner) for corner in safety.box)
        if np.abs(np.clip(position, box_low, box_high) - position).max() > _OUTSIDE_M:
            raise InputError(
                f"The tool is at {position.round(3).tolist()}, outside the box from {box_low.tolist()} to "
                f"{box_high.tolist()}. Guide it into the box, clear of everything, and calibrate again."
            )
        low, high = (box_low, box_high) if self._cartesian else safety.joint_range()
        here, size = self._measured(status)[self._axes], self._step_m / self._metres
        below, above = here - np.array(low)[self._axes], np.array(high)[self._axes] - here
        if (room := self._metres * np.maximum(below, above).min()) < self._step_m:
            raise InputError(
                f"calibrate.step_m is {self._step_m:g}, but the limits leave only {room:.3f} m on one axis. Lower it."
            )
        signs = np.where(above >= below, 1.0, -1.0)
        if self._cartesian and above[2] >= size:
            signs[2] = 1.0
        return size * signs

    def describe(self, steps: np.ndarray) -> str:
        if self._cartesian:
            moves = [f"{1000 * step:+.0f} mm along {axis}" for step, axis in zip(steps, "xyz", strict=True)]
            return f"the tool moves {', '.join(moves)}, and back after each"
        moves = [f"joint {joint + 1} by {step:+.3f} rad" for step, joint in zip(steps, _JOINTS, strict=True)]
        return f"the arm turns {', '.join(moves)}, and back after each"

    def run(self, steps: np.ndarray) -> _MotionLog:
        """Drive and log the `steps`. Raise a RunError if the arm is held, touches something or does not follow."""
        start = self._sample().command
        assert start is not None
        self._client.bridge.tell("act", self._client.epoch, start)
        self._pause()
        self._record_rest_force()
        for axis, step in enumerate(steps):
            self._step(axis, start + step * np.eye(7)[self._axes[axis]])
            self._step(axis, start)
        self._pause()
        self._client.bridge.tell("rest")
        return self._recording

    def _step(self, axis: int, target: np.ndarray) -> None:
        client, recording = self._client, self._recording
        first, began = len(recording.measured) - 1, client.now()
        limit = self._config.safety.translation_speed if self._cartesian else _ARM_M * self._config.safety.joint_speed
        client.bridge.tell("act", client.epoch, target)
        was = origin = recording.measured[first][axis]
        moved_at, followed = began, False
        while (now := self._sample().time) - began < self._step_m / limit + _STEP_TIMEOUT_S:
            position = recording.measured[-1][axis]
            if abs(position - was) > _STILL_M:
                was, moved_at = position, now
            followed = abs(position - origin) >= _FOLLOWED * self._step_m
            if followed and now - moved_at >= _STILL_S:
                break
        self._record_rest_force()
        if not followed:
            client.bridge.tell("stop", "a calibration that the arm does not follow")
            raise RunError(
                f"The arm covered {1000 * abs(was - origin):.1f} mm of a step of {1000 * self._step_m:g} mm. Check "
                "that its controller is active and that nothing is in the way, or raise calibrate.step_m."
            )
        recording.steps.append(_TestStep(axis, slice(first, len(recording.measured))))

    def _pause(self) -> None:
        began = self._client.now()
        while self._sample().time - began < _PAUSE_S:
            pass

    def _record_rest_force(self) -> None:
        """Log the force on the resting arm. Stop if it differs from the first, since that is a contact."""
        if not self._forces:
            return
        forces = self._recording.forces
        forces.append(np.mean(self._forces[-round(_STILL_S / 2 / _POLL_S) :], axis=0))
        if (change := np.linalg.norm(forces[-1] - forces[0])) > _TOUCH_N:
            self._client.bridge.tell("stop", "a contact in the calibration")
            raise RunError(
                f"The force changed by {change:.1f} N in one step, so the arm touches something. Guide it into free "
                "space, and calibrate again."
            )

    def _sample(self) -> BridgeStatus:
        client, recording, epoch = self._client, self._recording, self._client.epoch
        client.sleep(_POLL_S)
        status = client.status(frames=True)
        if status.epoch != epoch:
            raise RunError(f"The arm was held, so nothing was measured. {status.fault} Calibrate again.")
        client.bridge.tell("keep_alive", epoch)
        assert status.state is not None and status.command is not None
        recording.commanded_at.append(status.time)
        recording.commanded.append(self._metres * status.command[self._axes])
        recording.measured_at.append(status.state.stamp)
        recording.measured.append(self._metres * self._measured(status)[self._axes])
        if status.state.force is not None:
            self._forces.append(status.state.force + status.tare[:3])
        for role, camera in self._cameras.items():
            frame, pictures = status.frames[role], recording.pictures[role]
            recording.frame_ages[role].append(status.time - frame.stamp)
            if frame.stamp not in pictures:
                pictures[frame.stamp] = frame_to_image(frame, camera, _PICTURE).ravel()
        return status

    def _measured(self, status: BridgeStatus) -> np.ndarray:
        assert status.state is not None
        return status.state.pose if self._cartesian else status.state.joints


@dataclass(frozen=True)
class _TestStep:
    axis: int
    samples: slice


@dataclass
class _MotionLog:
    """Commands and measurements are `[3]`, in metres along the three axes that are moved."""

    commanded_at: list[float] = field(default_factory=list)
    commanded: list[np.ndarray] = field(default_factory=list)
    measured_at: list[float] = field(default_factory=list)
    measured: list[np.ndarray] = field(default_factory=list)
    steps: list[_TestStep] = field(default_factory=list)
    forces: list[np.ndarray] = field(default_factory=list)  # untared, one for each rest; none if the arm reports none
    pictures: dict[str, dict[float, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))  # by role and stamp
    frame_ages: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by their stamps


def fit_step(
    commanded_at: np.ndarray, commanded: np.ndarray, measured_at: np.ndarray, measured: np.ndarray
) -> StepResponse:
    """Fit a lag with dead time. All arguments are `[samples]`, and both signals begin at rest at zero.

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

    starts = [np.array([dead_time, 0.1]) for dead_time in np.arange(0.01, _MAX_LAG_S, 0.05)]
    start = min(starts, key=lambda each: np.square(misfit(each)).sum())
    fitted = least_squares(misfit, start, bounds=([0, _GRID_S], [_MAX_LAG_S, _MAX_LAG_S]), x_scale=0.1).x
    return StepResponse(*map(float, fitted))


def fit_camera_delay(
    stamps: np.ndarray, pictures: np.ndarray, measured_at: np.ndarray, displacement: np.ndarray
) -> float | None:
    """Return the seconds by which pictures are older than their stamps, or None if they do not show the motion.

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
    pictures = _residuals(drift, pictures.astype(float))
    liveliest = np.argsort(pictures.var(axis=0))[-round(_FITTED_PIXELS * pictures.shape[1]) :]
    pictures = pictures[:, liveliest]

    def residual(delay: float) -> float:
        seen = np.column_stack([np.interp(stamps - delay, measured_at, axis) for axis in displacement.T])
        powers = [seen**power for power in range(1, _DEGREE + 1)]
        return float(np.square(_residuals(np.column_stack((drift, *powers)), pictures)).sum())

    residuals = np.array([residual(delay) for delay in _CAMERA_DELAYS_S])
    best = int(residuals.argmin())
    clear = residuals[best] < _CONTRAST * np.median(residuals) and pictures.std() > 0.1  # of 255 levels
    return float(_CAMERA_DELAYS_S[best]) if clear and 0 < best < len(residuals) - 1 else None


def advise(config: FrankaSettings, measured: Measurements) -> Calibration:
    """Turn measurements into `robot.*` settings and sentences. A timeout is raised if need be, and never lowered."""
    response, offset = measured.response, _rounded(measured.tool_offset, 4)
    settings: dict[str, Any] = {"safety.tool_offset": offset, **_pace_settings(config, measured)}
    findings = [
        f"Step response: dead time {response.dead_time_s:.3f} s, time constant {response.time_constant_s:.3f} s, "
        f"steady error up to {1000 * measured.steady_error_m:.1f} mm.",
        f"Tool: {offset} m from the flange.",
    ]
    if measured.force is None:
        findings.append("Force: the arm reports none.")
    else:
        settings["safety.tare"] = _rounded(measured.force, 1)
        findings.append(_force_finding(measured.force))
    findings += [_camera_finding(config, role, timing, settings) for role, timing in measured.cameras.items()]
    return Calibration(settings, (*findings, _simulation_finding(measured)))


def _describe_tool(offset: np.ndarray, config: FrankaSettings) -> str:
    text = f"The arm reports its tool at {_rounded(offset, 4)} m from the flange."
    expected = config.safety.tool_offset
    if expected is None or np.linalg.norm(offset - expected) <= _OTHER_TOOL_M:
        return text
    return (
        f"{text} That is NOT robot.safety.tool_offset, {list(expected)}, and the box limits only the reported point. "
        "Go on only if that point is your tool's tip; otherwise press Ctrl-C and correct the end effector in Desk."
    )


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return [round(float(each), digits) + 0.0 for each in values]  # the sum turns -0.0 into 0.0


def _fit_measurements(recording: _MotionLog, offset: np.ndarray, step_m: float) -> Measurements:
    commanded_at, commanded = np.array(recording.commanded_at), np.array(recording.commanded)
    measured_at, measured = np.array(recording.measured_at), np.array(recording.measured)
    fits, errors = [], []
    for step in recording.steps:
        asked, moved = (each[step.samples, step.axis] for each in (commanded, measured))
        asked, moved = asked - asked[0], moved - moved[0]
        fits.append(fit_step(commanded_at[step.samples], asked, measured_at[step.samples], moved))
        errors.append(abs(asked[-1] - moved[-1]))
    response = StepResponse(*np.median([(fit.dead_time_s, fit.time_constant_s) for fit in fits], axis=0).tolist())

    cameras, displacement = {}, (measured - measured[0]) / step_m
    for role, pictures in recording.pictures.items():
        delay = fit_camera_delay(np.array([*pictures]), np.array([*pictures.values()]), measured_at, displacement)
        ages = recording.frame_ages[role]
        cameras[role] = CameraTiming(delay, float(np.mean(ages)), max(ages))
    force = np.mean(recording.forces, axis=0) if recording.forces else None
    return Measurements(response, float(max(errors)), offset, force, cameras)


def _residuals(regressors: np.ndarray, values: np.ndarray) -> np.ndarray:
    basis = np.linalg.qr(regressors)[0]
    return values - basis @ (basis.T @ values)


def _pace_settings(config: FrankaSettings, measured: Measurements) -> dict[str, float]:
    if not config.paced:
        return {}
    action, safety, response = config.action, config.safety, measured.response
    if action.commanded is Space.POSE:
        travel_s = action.metres_per_unit / safety.translation_speed
    else:
        travel_s = action.radians_per_unit / safety.joint_speed
    needed = {
        "stall_s": response.dead_time_s + response.time_constant_s + 0.1,  # an arm that has yet to start is no stall
        "timeout_s": response.dead_time_s + _SETTLING * response.time_constant_s,
    }
    if action.mode == "delta":
        needed["timeout_s"] += min(travel_s, 10.0)
    return {f"pace.{key}": _round_up(value) for key, value in needed.items() if value > getattr(config.pace, key)}


def _force_finding(force: np.ndarray) -> str:
    load = round(-force[2] / _GRAVITY, 2) + 0.0
    finding = f"Force at rest: {_rounded(force, 1)} N, which is the weight of {load:.2f} kg that the arm does not know."
    if abs(load) > _LOAD_KG:
        finding += " Correct the end effector's mass in Desk and calibrate again: a tare does not stop the arm sagging."
    return finding


def _camera_finding(config: FrankaSettings, role: str, timing: CameraTiming, settings: dict[str, Any]) -> str:
    if timing.delay_s is None:
        return (
            f"Camera {role}: NOT measured, since its pictures did not follow the arm's motion. Bring the arm into its "
            "view, keep all else still, or raise calibrate.step_m."
        )
    delay = round(max(timing.delay_s, 0.0), 3)
    if not isinstance(config.cameras[role], dict):  # a table replaces a bare source
        settings[f"cameras.{role}.source"] = config.cameras[role]
    settings[f"cameras.{role}.delay_s"] = delay
    finding = f"Camera {role}: frames are {delay:.3f} s older than their stamps, and {delay + timing.age_s:.3f} s old."
    if (oldest := delay + timing.oldest_s) > config.safety.frame_timeout:
        finding += (
            f" At up to {oldest:.2f} s they exceed robot.safety.frame_timeout, so the arm will not run. Use a faster "
            "stream, or raise that."
        )
    return finding


def _simulation_finding(measured: Measurements) -> str:
    """Suggest delays for training and rehearsing. The simulator has one, from the picture to the motion."""
    ages = [max(each.delay_s or 0.0, 0.0) + each.age_s for each in measured.cameras.values()]
    delay = min(measured.response.dead_time_s + max(ages, default=0.0), _LONGEST_SIMULATED_S)
    commands = min(measured.response.dead_time_s, _LONGEST_SIMULATED_S)
    return (
        f"To train for this lag: sim.randomise=true sim.max_delay_s={delay:.2f}. "
        f"To rehearse it: robot.virtual=true robot.safety.tare=null robot.scene.delay_s={commands:.2f}."
    )


def _round_up(value: float) -> float:
    return math.ceil(10 * value) / 10
