"""`policy.conventions=`: what published checkpoints expect but do not store."""

from vla_rl.config.text import read_yaml
from vla_rl.config.values import build
from vla_rl.contracts import ActionSpec, Camera, Conventions, InputError
from vla_rl.contracts.conventions import DROID_VELOCITIES
from vla_rl.policy.known import KNOWN
from vla_rl.storage import read_json, user_path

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


def load_conventions(name: str) -> Conventions:
    """The preset `name`, or the YAML or JSON file of that name."""
    if name in PRESETS:
        return PRESETS[name]
    path = user_path(name)
    if not path.is_file():
        raise InputError(
            f"policy.conventions is '{name}', which is neither a preset ({', '.join(PRESETS)}) nor a file. "
            "docs/conventions.md shows how to write one."
        )
    values = read_yaml(path)
    is_stored = values.pop("format_version", None) is not None and path.suffix == ".json"
    try:
        conventions = build(Conventions, values, "")
    except InputError as error:
        raise InputError(f"{path} does not hold valid conventions: {error} See docs/conventions.md.") from error
    return Conventions.from_dict(read_json(path), str(path)) if is_stored else conventions
