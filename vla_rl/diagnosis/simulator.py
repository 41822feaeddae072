"""Checks of the simulator alone: its versions, what its actions and frames mean, and its speed."""

import time
from statistics import median

import numpy as np

from vla_rl.conformance import episodes, motion
from vla_rl.conformance.probe import BrokenError, NotApplicableError, Probe, ended
from vla_rl.contracts import Env, EnvSpec, Observation, SimConfig
from vla_rl.diagnosis.findings import Finding

_MEANINGS = (episodes.fresh_frame, motion.upright_images, motion.translation, motion.rotation, motion.gripper)
_TIMED_ACTIONS, _REPEATS = 4, 3
_SLOW_FRAMES_S = 0.05


def describe_pins(sim: SimConfig, spec: EnvSpec) -> Finding:
    """A simulator gives no `spec` unless its pins are met."""
    side = getattr(sim.by_suite()[0], "_side", None)
    pins = ", ".join(f"{name} {version}" for name, version in side.pins.items()) if side else ""
    protocol = "; ".join(f"{name}: {value}" for name, value in spec.protocol.items())
    met = f"{spec.choice} has its pinned {pins}." if pins else f"{spec.choice} pins no version."
    return Finding("pins", "ok", f"{met} {protocol}".strip())


def check_contract(sim: SimConfig, env: Env) -> Finding:
    """Those checks of `vla-rl conform` on which a policy's success depends."""
    exempt, passed = sim.exemptions(), []
    probe = Probe(env, repeatable="seeding" not in exempt)
    for check in (episodes.shapes, *_MEANINGS):
        if check.__name__ in exempt:
            continue
        try:
            check(probe)
            passed.append(check.__name__)
        except NotApplicableError:
            continue
        except BrokenError as fault:
            fix = "Correct the simulator or its description. `vla-rl conform` runs all such checks."
            return Finding("simulator", "fault", f"It fails {check.__name__}: {fault}.", fix)
    return Finding("simulator", "ok", f"It passes {', '.join(passed)}.")


def check_rendering(env: Env, starts: Observation) -> Finding:
    """A chunk that is observed after each action, less one that is observed once, leaves the time of drawing."""
    if not starts.images:
        return Finding("rendering", "ok", "The simulator has no camera.")
    for role, frames in starts.images.items():
        if (frames == frames[:, :1, :1]).all():
            fix = "Check the camera's name and pose, the lights and the graphics driver."
            return Finding("rendering", "fault", f"The {role} camera's frames are of one colour.", fix)
    once, always = (_time_chunk(env, frames) for frames in (1, _TIMED_ACTIONS))
    if once is None or always is None:
        return Finding("rendering", "unknown", "The episodes end too soon to be timed.")
    drawing = max(always - once, 0) / (_TIMED_ACTIONS - 1)
    physics = max(once - drawing, 0) / _TIMED_ACTIONS
    text = f"In one slot, an observation takes {1000 * drawing:.1f} ms and an action {1000 * physics:.1f} ms."
    if drawing > max(_SLOW_FRAMES_S, _TIMED_ACTIONS * physics):
        fix = "Draw on a GPU, lower sim.image_size or, where the simulator has it, train with sim.renderer=fast."
        return Finding("rendering", "warning", f"Drawing takes most of the time. {text}", fix)
    return Finding("rendering", "ok", text)


def fingers_start_open(env: Env) -> bool:
    probe = Probe(env, repeatable=False)
    if not probe.has_gripper or not probe.steerable:
        return False
    first = probe.start()
    opened = probe.run(probe.actions(int(np.ceil(probe.spec.action.rate_hz / 2))))
    start, widest = (np.abs(each.state["finger_pos"]).sum() for each in (first, opened))
    return bool(start > 0.8 * widest)


def _time_chunk(env: Env, frames: int) -> float | None:
    probe, times = Probe(env, repeatable=False), []
    for _ in range(_REPEATS):
        probe.start()
        began = time.perf_counter()
        step = env.step([0], probe.actions(_TIMED_ACTIONS)[None], frames)
        times.append(time.perf_counter() - began)
        if ended(step) and step.steps[0] < _TIMED_ACTIONS:
            return None
    return median(times)
