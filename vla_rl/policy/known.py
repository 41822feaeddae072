"""The state's frame and the shares of environments that we know, for files and presets that do not state them."""

from dataclasses import replace
from typing import Any

from vla_rl.contracts import EnvSpec

_TABLETOP = {"state_frame": "base", "share": 0.88, "rotation_share": 1.0}
_ROBOSUITE = {"state_frame": "world", "share": 0.25, "rotation_share": 0.25}

KNOWN: dict[str, dict[str, Any]] = {
    "tabletop": _TABLETOP,
    "tabletop_warp": _TABLETOP,
    "libero": _ROBOSUITE,
    "robosuite": _ROBOSUITE,
    "maniskill": {"state_frame": "world"},
    "droid": {"state_frame": "base", "share": 0.4},  # of DROID's controller and gains on a simulated Panda
}
"""By `EnvSpec.simulator`. Tests measure each share again."""


def with_known(spec: EnvSpec) -> EnvSpec:
    """`spec`, with what is known in place of what it leaves open."""
    known: dict[str, Any] = {"state_frame": "base"} if spec.group == "robot" else KNOWN.get(spec.simulator, {})
    return replace(spec, **{name: value for name, value in known.items() if getattr(spec, name) is None})
