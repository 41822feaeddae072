"""One calibration with the operator: arming, their go, the motions and the fits."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_robot.calibration.fitting import StepResponse, fit_camera_delay, fit_step
from vla_rl_robot.calibration.motions import Motions, Recording
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.safety.kinematics import Tool
from vla_rl_robot.settings import FrankaSettings

T = TypeVar("T", bound=FrankaSettings)

_OTHER_TOOL_M = 0.01


@dataclass(frozen=True)
class CameraTiming:
    delay_s: float | None  # that its stamps hide; None if it did not see the motion
    age_s: float  # of its newest frame, by the stamps: the mean,
    oldest_s: float  # and the most


@dataclass(frozen=True, eq=False)
class Measurements:
    response: StepResponse  # the median of the steps
    steady_error_m: float  # the most by which a step fell short or overshot
    tool_offset: np.ndarray  # [3]: from the flange, on its axes
    force: np.ndarray | None  # [3]: untared, of the free arm at rest
    cameras: dict[str, CameraTiming]


def for_calibration(config: T) -> T:
    """The settings to open the robot with: its own limits, but nothing that a calibration is to find."""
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
    """`config` is the user's, and `client` leads to a robot that was opened with `for_calibration(config)`."""
    motions = Motions(config, client, step_m)
    motions.plan(client.status())  # what cannot work is refused before anybody arms
    client.arm()
    client.bridge.tell("comply", "task")
    status = client.status()
    assert status.state is not None
    steps, offset = motions.plan(status), Tool(status.state).offset
    news = f"{_tool_news(offset, config)} Next, {motions.describe(steps)}. Stand clear, and out of the cameras' view."
    if config.unattended:
        client.tell(news)
    elif not client.wait_for_go(news):
        raise RunError(f"The arm was held, so nothing was measured. {client.status().fault} Calibrate again.")
    return _evaluate(motions.run(steps), offset, step_m)


def _tool_news(offset: np.ndarray, config: FrankaSettings) -> str:
    news, expected = f"The arm reports its tool at {rounded(offset, 4)} m from the flange.", config.safety.tool_offset
    if expected is None or np.linalg.norm(offset - expected) <= _OTHER_TOOL_M:
        return news
    return (
        f"{news} That is NOT robot.safety.tool_offset, {list(expected)}, and the box limits only the reported point. "
        "Go on only if that point is your tool's tip; otherwise press Ctrl-C and correct the end effector in Desk."
    )


def rounded(values: np.ndarray, digits: int) -> list[float]:
    return [round(float(each), digits) + 0.0 for each in values]  # the sum turns -0.0 into 0.0


def _evaluate(recording: Recording, offset: np.ndarray, step_m: float) -> Measurements:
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
