"""Conventions files: a first guess for another library's checkpoint, and corrections."""

import re
from itertools import combinations
from pathlib import Path

import yaml

from vla_rl.contracts import AXIS_ANGLE, Camera, Conventions, EnvSpec
from vla_rl.policy import MANIFEST, PolicyConfig, Unstated
from vla_rl.storage import read_json, user_path, write_json, write_text

DRAFT = "conventions.yaml"

_ON_THE_HAND = re.compile(r"wrist|hand|gripper|image2")
_HEADER = """\
# Drafted by `vla-rl doctor`, for policy.conventions=. Check each entry against the checkpoint's training data.
# action: the simulator's. If the checkpoint learnt other actions, it does not fit.
# cameras: the checkpoint's key for each of the simulator's cameras. Flips apply to the upright, unmirrored frame.
# state: the fields that are joined into the state vector, in order.
"""


def guess(inputs: Unstated, spec: EnvSpec) -> Conventions:
    """Guess a checkpoint's conventions, matching its cameras by name and its state by size."""
    keys, cameras = list(inputs.cameras), {}
    for by_name in (True, False):
        for role in spec.cameras:
            alike = [key for key in keys if bool(_ON_THE_HAND.search(key)) == (role == "wrist") or not by_name]
            if role not in cameras and alike:
                cameras[role] = Camera(alike[0], mirror=spec.simulator == "libero")
                keys.remove(alike[0])
    in_order = dict(sorted(cameras.items(), key=lambda pair: inputs.cameras.index(pair[1].key)))
    return Conventions(spec.action, in_order, _state(inputs.state_size, spec))


def describes(conventions: Conventions, inputs: Unstated) -> bool:
    """Return whether a dataset's conventions name the checkpoint's cameras, as they do if it learnt from it."""
    keys = {camera.key for camera in conventions.cameras.values()}
    return keys <= set(inputs.cameras) and bool(keys) == bool(inputs.cameras)


def write_draft(folder: Path, conventions: Conventions) -> Path:
    values = conventions.to_dict() | {"state": list(conventions.state)}
    write_text(folder / DRAFT, _HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
    return folder / DRAFT


def write_correction(folder: Path, config: PolicyConfig, conventions: Conventions) -> str:
    """Write `conventions` in the form that this kind of policy takes. Return a sentence on how to use them."""
    if hasattr(config, "conventions"):
        return f"Add policy.conventions={write_draft(folder, conventions)}"
    stored = user_path(config.path) / MANIFEST
    if config.path is not None and stored.is_file() and "base" not in (manifest := read_json(stored)):
        write_json(folder / MANIFEST, manifest | {"conventions": conventions.to_dict()})
        return f"Copy {folder / MANIFEST} over {stored}"
    return f"Give the policy the conventions in {write_draft(folder, conventions)}"


def _state(size: int | None, spec: EnvSpec) -> tuple[str, ...]:
    """Return LIBERO's state fields if they have `size` numbers, or else the fewest that do, with any gripper last."""
    sizes = {AXIS_ANGLE: 3} if "eef_quat" in spec.state else {}
    sizes |= spec.state
    order = ["eef_pos", AXIS_ANGLE, "eef_quat", "joint_pos", *spec.state]
    fields = sorted(sizes, key=lambda name: (name in ("finger_pos", "gripper_pos"), order.index(name)))
    usual = Conventions.state if set(Conventions.state) <= sizes.keys() else tuple(spec.state)
    others = (chosen for count in range(min(len(fields), 4) + 1) for chosen in combinations(fields, count))
    return next((each for each in (usual, *others) if sum(sizes[name] for name in each) == size), usual)
