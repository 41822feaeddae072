"""The sizes that the settings promise before Isaac starts, and whether the running task keeps the promise."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from vla_rl.contracts import ActionSpec, EnvSpec, InputError, require
from vla_rl_sims.mapping import action_spec, unknown_action

_USUAL = {"eef_pos": 3, "eef_quat": 4, "finger_pos": 2}
_COLUMNS = re.compile(r"\[(\d*):(\d+)\]")


def declared_state(state: Mapping[str, Any]) -> dict[str, int]:
    sizes = {}
    for name, source in state.items():
        if source is None:
            continue
        columns = _COLUMNS.search(str(source))
        sizes[name] = int(columns[2]) - int(columns[1] or 0) if columns else _USUAL.get(name, 0)
        expected = f"{str(source).partition('[')[0]}[START:STOP], which states its size, with 0 <= START < STOP"
        require(sizes[name] > 0, f"sim.state.{name}", source, expected)
    return sizes


def declared_action(action: Mapping[str, Any]) -> ActionSpec:
    size = action.get("size")
    if not isinstance(size, int) or size < 1:
        raise InputError(f"sim.action.size is {size!r}, but it must be the number of coordinates of an action.")
    require("rate_hz" in action, "sim.action.rate_hz", None, "the task's actions per second")
    return action_spec(action, unknown_action(size, rate_hz=1.0))


def check_sizes(
    spec: EnvSpec, cameras: Mapping[str, tuple[int, int]], state: Mapping[str, int], rate_hz: float | None
) -> None:
    """Refuse every difference at once, since each further attempt costs a start of Isaac."""
    problems = [
        f"the {role} camera is {height} by {width} pixels, so set sim.image_size=[{height},{width}]"
        for role, (height, width) in cameras.items()
        if (height, width) != spec.cameras[role]
    ]
    problems += [
        f"sim.state.{name} has {size} numbers and not {spec.state[name]}, so end it with [START:STOP]"
        for name, size in state.items()
        if size != spec.state[name]
    ]
    if rate_hz is not None and not math.isclose(rate_hz, spec.action.rate_hz, rel_tol=5e-3):
        problems.append(f"it takes {rate_hz:.4g} actions a second, so set sim.action.rate_hz={rate_hz:.4g}")
    if problems:
        raise InputError(f"The settings do not describe {spec.tasks[0].name}: {'; '.join(problems)}.")
