"""From a calibration's measurements to `robot.*` settings, and to what a person should know."""

import math
from typing import Any

import numpy as np

from vla_rl.contracts import Calibration
from vla_rl_robot.calibration.measuring import CameraTiming, Measurements, rounded
from vla_rl_robot.safety import Space
from vla_rl_robot.settings import FrankaSettings

_GRAVITY = 9.81
_LOAD_KG = 0.2  # less is within the error of a Franka's estimate
_SETTLING = 4  # time constants, for 98% of a step
_LONGEST_SIMULATED_S = 1.0


def advise(config: FrankaSettings, measured: Measurements) -> Calibration:
    """A waiting time is raised where the arm needs it, and never lowered."""
    response, offset = measured.response, rounded(measured.tool_offset, 4)
    settings: dict[str, Any] = {"safety.tool_offset": offset, **_pace(config, measured)}
    findings = [
        f"Step response: dead time {response.dead_time_s:.3f} s, time constant {response.time_constant_s:.3f} s, "
        f"steady error up to {1000 * measured.steady_error_m:.1f} mm.",
        f"Tool: {offset} m from the flange.",
    ]
    if measured.force is None:
        findings.append("Force: the arm reports none.")
    else:
        settings["safety.tare"] = rounded(measured.force, 1)
        findings.append(_force(measured.force))
    findings += [_camera(config, role, timing, settings) for role, timing in measured.cameras.items()]
    return Calibration(settings, (*findings, _simulation(measured)))


def _pace(config: FrankaSettings, measured: Measurements) -> dict[str, float]:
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
    return {f"pace.{key}": _up(value) for key, value in needed.items() if value > getattr(config.pace, key)}


def _force(force: np.ndarray) -> str:
    load = round(-force[2] / _GRAVITY, 2) + 0.0
    finding = f"Force at rest: {rounded(force, 1)} N, which is the weight of {load:.2f} kg that the arm does not know."
    if abs(load) > _LOAD_KG:
        finding += " Correct the end effector's mass in Desk and calibrate again: a tare does not stop the arm sagging."
    return finding


def _camera(config: FrankaSettings, role: str, timing: CameraTiming, settings: dict[str, Any]) -> str:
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


def _simulation(measured: Measurements) -> str:
    """The simulator has one delay, from the picture to the motion. These keys do nothing on a real arm."""
    ages = [max(each.delay_s or 0.0, 0.0) + each.age_s for each in measured.cameras.values()]
    delay = min(measured.response.dead_time_s + max(ages, default=0.0), _LONGEST_SIMULATED_S)
    commands = min(measured.response.dead_time_s, _LONGEST_SIMULATED_S)
    return (
        f"To train for this lag: sim.randomise=true sim.max_delay_s={delay:.2f}. "
        f"To rehearse it: robot.virtual=true robot.safety.tare=null robot.scene.delay_s={commands:.2f}."
    )


def _up(value: float) -> float:
    return math.ceil(10 * value) / 10
