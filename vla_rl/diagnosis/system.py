"""Checks of the installed packages, the devices and the simulator, which need no policy."""

import platform
import shutil
import sys
import time
from collections.abc import Iterable
from importlib import metadata
from statistics import median

import numpy as np
import torch
from packaging.requirements import Requirement

from vla_rl.contracts import Env, EnvSpec, Observation, SimConfig, usable_cores
from vla_rl.diagnosis import conformance
from vla_rl.diagnosis.conformance import ContractViolation, NotApplicableError, Probe, ended
from vla_rl.distributed.device import ADVICE, cuda_fault
from vla_rl.envs.side_environment import installed_version
from vla_rl.policy.memory import GIB, total_memory
from vla_rl.training.preflight import Finding

_POLICY_EXTRAS = ("lerobot", "openvla")  # a simulator checks its own pins, under its own Python
_CONTRACT_CHECKS = (
    conformance.shapes,
    conformance.fresh_frame,
    conformance.upright_images,
    conformance.translation,
    conformance.rotation,
    conformance.gripper,
)
_TIMED_ACTIONS, _REPEATS = 4, 3
_SLOW_FRAMES_S = 0.05


def check_install(requirements: Iterable[str] | None = None) -> Finding:
    """Check the installed versions against `requirements`, by default vla-rl's. An absent extra is no fault."""
    try:
        declared = [Requirement(text) for text in requirements or metadata.requires("vla-rl") or ()]
    except metadata.PackageNotFoundError:
        return Finding("install", "unknown", "vla-rl runs from a checkout without being installed.", "Run `make`.")
    core = [each for each in declared if each.marker is None]
    if unmet := _unmet(core):
        fix = "In the checkout, run `make install`, or `pip install .` for your own environment."
        return Finding("install", "fault", f"vla-rl needs {unmet} under {sys.executable}.", fix)
    for extra in _POLICY_EXTRAS:
        own = [each for each in declared if each.marker and each.marker.evaluate({"extra": extra})]
        if unmet := _unmet(each for each in own if installed_version(each.name)):
            fix = f"To use its policies, run `pip install '.[{extra}]'` in the checkout."
            return Finding("install", "warning", f"The '{extra}' extra needs {unmet}.", fix)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return Finding("install", "ok", f"{versions}, and all {len(core)} requirements are met.")


def check_device(wanted: str, device: torch.device) -> Finding:
    host = f"{usable_cores()} cores and {total_memory(torch.device('cpu')) / GIB:.0f} GiB"
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        text = f"{torch.cuda.get_device_name(device)} has {free / GIB:.0f} of {total / GIB:.0f} GiB free, with {host}."
        if free < 0.75 * total:  # the memory plan counts on all of it
            return Finding("devices", "warning", text, "Stop the other programs on it, or choose device=cuda:N.")
        return Finding("devices", "ok", text)
    if wanted == "auto" and shutil.which("nvidia-smi"):
        text = cuda_fault() or "An NVIDIA driver is installed, but PyTorch sees no GPU."
        return Finding("devices", "warning", text, f"Check CUDA_VISIBLE_DEVICES. {ADVICE}")
    return Finding("devices", "ok", f"The policy runs on the CPU, with {host}.")


def describe_pins(sim: SimConfig, spec: EnvSpec) -> Finding:
    """Report the simulator's pinned versions. They are met, or it would not have given a `spec`."""
    side = getattr(sim.by_suite()[0], "side_environment", None)
    pins = ", ".join(f"{name} {version}" for name, version in side.pins.items()) if side else ""
    protocol = "; ".join(f"{name}: {value}" for name, value in spec.protocol.items())
    met = f"{spec.choice} has its pinned {pins}." if pins else f"{spec.choice} pins no version."
    return Finding("pins", "ok", f"{met} {protocol}".strip())


def check_contract(sim: SimConfig, env: Env) -> Finding:
    """Run those checks of `vla-rl conform` on which a policy's success depends."""
    exempt, passed = sim.exemptions(), []
    probe = Probe(env, repeatable="seeding" not in exempt)
    for check in _CONTRACT_CHECKS:
        if check.__name__ in exempt:
            continue
        try:
            check(probe)
            passed.append(check.__name__)
        except NotApplicableError:
            continue
        except ContractViolation as fault:
            fix = "Correct the simulator or its description. `vla-rl conform` runs all such checks."
            return Finding("simulator", "fault", f"It fails {check.__name__}: {fault}.", fix)
    return Finding("simulator", "ok", f"It passes {', '.join(passed)}.")


def check_rendering(env: Env, starts: Observation) -> Finding:
    """Refuse blank frames, and time the drawing: a chunk that is observed after each action, less one that is not."""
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


def _unmet(requirements: Iterable[Requirement]) -> str:
    found = ((each, installed_version(each.name)) for each in requirements)
    return ", ".join(
        f"{each.name}{each.specifier} (found {version or 'none'})"
        for each, version in found
        if version is None or not each.specifier.contains(version, prereleases=True)
    )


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
