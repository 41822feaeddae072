"""Making a checkpoint ready for another robot's demonstrations, but for its statistics."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.policy import Motion
from vla_rl_policies.fine_tuning import demonstrated_conventions, stored_conventions
from vla_rl_policies.lerobot.checkpoint import Checkpoint
from vla_rl_policies.lerobot.pipeline import ABSOLUTE, RELATIVE, RENAME, StoredPipeline

_IMAGE = "observation.image"
_USUAL_ROLES = ("scene", "wrist")


def dataset_conventions(spec: EnvSpec, motions: Sequence[Motion], slots: Sequence[str] = ()) -> Conventions:
    """Those of the demonstrations, so that LeRobot can feed the policy as it would from that dataset.

    A model with fixed camera `slots` gets the scene in the first, the wrist in the second, and others where is room.
    """
    conventions, stored = demonstrated_conventions(spec, motions), stored_conventions(spec, motions)
    roles = list(conventions.cameras)
    keys = {role: f"{_IMAGE}s.{role}" for role in roles}
    if all(role in stored.cameras and stored.cameras[role].key.startswith(_IMAGE) for role in roles):
        keys = {role: stored.cameras[role].key for role in roles}
    if slots:
        if len(roles) > len(slots):
            raise InputError(
                f"The demonstrations have the cameras {', '.join(roles)}, and this model holds at most {len(slots)}. "
                f"Give policy.conventions= a file that chooses some, with keys from {', '.join(slots)}."
            )
        keys = {role: slot for role, slot in zip(_USUAL_ROLES, slots, strict=False) if role in roles}
        free = [slot for slot in slots if slot not in keys.values()]
        keys |= zip([role for role in roles if role not in keys], free, strict=False)
    return replace(conventions, cameras={role: replace(conventions.cameras[role], key=keys[role]) for role in roles})


def without_robot(checkpoint: Checkpoint) -> Checkpoint:
    """Without the old robot's names for cameras and joints, nor its way of subtracting the state from actions."""
    forgotten = {"use_relative_actions": False, "action_feature_names": None}
    config = checkpoint.config | {key: value for key, value in forgotten.items() if key in checkpoint.config}
    return replace(
        checkpoint,
        config=config,
        preprocessor=_with_settings(
            checkpoint.preprocessor, {RELATIVE: {"enabled": False}, RENAME: {"rename_map": {}}}
        ),
        postprocessor=_with_settings(checkpoint.postprocessor, {ABSOLUTE: {"enabled": False}}),
    )


def widened(checkpoint: Checkpoint, state_size: int, action_size: int) -> tuple[Checkpoint, tuple[str, ...]]:
    """With room for so many numbers in a family that pads them, and a caveat if there was too little."""
    if not checkpoint.family.padded:
        return checkpoint, ()
    needed = {"max_state_dim": state_size, "max_action_dim": action_size}
    if checkpoint.one_width:
        needed = dict.fromkeys(needed, max(needed.values()))
    wider = {key: size for key, size in needed.items() if size > checkpoint.config[key]}
    caveats = tuple(
        f"The checkpoint's {key} is {checkpoint.config[key]}, and the demonstrations need {size}, so it was widened. "
        "The new weights start at zero."
        for key, size in wider.items()
    )
    return replace(checkpoint, config=checkpoint.config | wider), caveats


def _with_settings(stored: StoredPipeline, settings: dict[str, dict[str, object]]) -> StoredPipeline:
    changed = replace(stored, description=copy.deepcopy(stored.description))
    for step in settings.keys() & changed.steps.keys():
        changed.steps[step]["config"] = settings[step]
    return changed
