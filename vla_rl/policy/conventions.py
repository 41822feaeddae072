"""What published checkpoints and known environments expect but do not store: `policy.conventions=`."""

from dataclasses import replace
from typing import Any

from vla_rl.config.text import read_yaml
from vla_rl.config.values import build
from vla_rl.contracts import ActionSpec, Camera, Conventions, EnvSpec, InputError
from vla_rl.contracts.conventions import DROID_VELOCITIES
from vla_rl.storage import read_json, user_path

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
"""The state's frame and the shares of each `EnvSpec.simulator`. Tests measure each share again."""


def with_known_values(spec: EnvSpec) -> EnvSpec:
    """Return `spec`, with the state's frame and the shares from `KNOWN` where it states none."""
    known: dict[str, Any] = {"state_frame": "base"} if spec.group == "robot" else KNOWN.get(spec.simulator, {})
    return replace(spec, **{name: value for name, value in known.items() if getattr(spec, name) is None})


# LIBERO draws upside down and its datasets turn that by 180°, which leaves an upright mirror image.
LIBERO = Conventions(
    ActionSpec(),
    {
        "scene": Camera("observation.images.image", mirror=True),
        "wrist": Camera("observation.images.image2", mirror=True),
    },
    **KNOWN["libero"],
)

# Seven joint velocities and the gripper's position, which like `gripper_pos` runs from 0 (open) to 1 (closed).
DROID = Conventions(
    DROID_VELOCITIES,
    {"scene": Camera("observation.images.base_0_rgb"), "wrist": Camera("observation.images.left_wrist_0_rgb")},
    ("joint_pos", "gripper_pos"),
    **KNOWN["droid"],
)

PRESETS = {"libero": LIBERO, "droid": DROID}


def load_conventions(name: str, key: str = "policy.conventions") -> Conventions:
    """Return the preset `name`, or read the YAML or JSON file of that name. Errors name the setting `key`."""
    if name in PRESETS:
        return PRESETS[name]
    path = user_path(name)
    if not path.is_file():
        raise InputError(
            f"{key} is '{name}', which is neither a preset ({', '.join(PRESETS)}) nor a file. "
            "docs/conventions.md shows how to write one."
        )
    values = read_yaml(path)
    is_stored = values.pop("format_version", None) is not None and path.suffix == ".json"
    try:
        conventions = build(Conventions, values, "")
    except InputError as error:
        raise InputError(f"{path} does not hold valid conventions: {error} See docs/conventions.md.") from error
    return Conventions.from_dict(read_json(path), str(path)) if is_stored else conventions
