"""Matching a checkpoint to an environment: choosing its conventions, and checking that all three agree."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from vla_rl.contracts import Camera, Conventions, EnvSpec, InputError
from vla_rl.policy import LIBERO, MissingConventions, Motion
from vla_rl_policies.config import arm_state, demonstrated_conventions, stored_conventions
from vla_rl_policies.lerobot.checkpoint import (
    ABSOLUTE,
    ACTION,
    NORMALIZE,
    RELATIVE,
    RENAME,
    STATE,
    STATISTICS,
    UNNORMALIZE,
    LeRobotCheckpoint,
    StoredPipeline,
)
from vla_rl_policies.lerobot.statistics import is_base_model

ASSUMED_LIBERO = (
    "The checkpoint does not state its conventions, so those of the usual LIBERO datasets are assumed. "
    "Confirm them with policy.conventions=libero, or give a file."
)

_IMAGE = "observation.image"
_USUAL_ROLES = ("scene", "wrist")


def check_compatible(checkpoint: LeRobotCheckpoint, conventions: Conventions, spec: EnvSpec) -> tuple[str, ...]:
    """Raise if `checkpoint` cannot act in `spec` under `conventions`. Otherwise return any caveats."""
    conventions.conversion(spec)
    state_size, action_size = conventions.state_size(spec), conventions.action.size
    if is_base_model(checkpoint):  # report the missing statistics first: they are the real cause
        _check_statistics(checkpoint.preprocessor, NORMALIZE, STATE, "STATE", state_size)
        _check_statistics(checkpoint.preprocessor, NORMALIZE, ACTION, "ACTION", action_size)
    fed, masked = _match_cameras(checkpoint, conventions)
    _check_sizes(checkpoint, state_size, action_size)
    _check_relative_actions(checkpoint, state_size, action_size)
    _check_statistics(checkpoint.preprocessor, NORMALIZE, STATE, "STATE", state_size)
    for key in fed:
        _check_statistics(checkpoint.preprocessor, NORMALIZE, key, "VISUAL", 3)
    _check_statistics(checkpoint.preprocessor, NORMALIZE, ACTION, "ACTION", action_size)
    _check_statistics(checkpoint.postprocessor, UNNORMALIZE, ACTION, "ACTION", action_size)
    if checkpoint.fixed_cameras:  # openpi always has three, and masks those that a robot lacks
        return ()
    return tuple(
        f"The checkpoint's camera {key} gets no frames and is masked. It must have been trained so." for key in masked
    )


def assume_conventions(checkpoint: LeRobotCheckpoint, spec: EnvSpec) -> tuple[Conventions, tuple[str, ...]]:
    """Choose conventions for a checkpoint that states none, and return them with a caveat if they are a guess.

    A base model has not learnt any yet, so it may take the environment's.
    """
    if known := checkpoint.family.find_published(checkpoint.source):
        return known.conventions, ()
    if spec.simulator == "libero":
        return LIBERO, () if is_base_model(checkpoint) else (ASSUMED_LIBERO,)
    if is_base_model(checkpoint):
        return env_conventions(spec), ()
    raise no_conventions_error(checkpoint.name, spec)


def env_conventions(spec: EnvSpec) -> Conventions:
    """Conventions for random weights: the environment's own actions, cameras and state, with LIBERO's mirroring."""
    cameras = {role: Camera(f"observation.images.{role}", mirror=True) for role in spec.cameras}
    return Conventions(spec.action, cameras, arm_state(spec), state_frame=spec.state_frame)


def dataset_conventions(spec: EnvSpec, motions: Sequence[Motion], slots: Sequence[str] = ()) -> Conventions:
    """The demonstrations' conventions, with camera keys under which LeRobot could feed the policy from that dataset.

    A model with fixed camera `slots` gets the scene in the first, the wrist in the second, and others in free ones.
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


def without_robot(checkpoint: LeRobotCheckpoint) -> LeRobotCheckpoint:
    """Remove what is specific to the old robot: its camera and joint names, and its relative actions."""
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


def widen_padding(
    checkpoint: LeRobotCheckpoint, state_size: int, action_size: int
) -> tuple[LeRobotCheckpoint, tuple[str, ...]]:
    """Raise the padded state and action sizes to at least those given. Returns a caveat for each that grew."""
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


def unseen_suite_caveats(checkpoint: LeRobotCheckpoint, spec: EnvSpec) -> tuple[str, ...]:
    """A caveat if a published checkpoint is run on a suite that it was not trained on."""
    family = checkpoint.family
    if (known := family.find_published(checkpoint.source)) is None:
        return ()
    unseen = [part.suite for part in spec.parts or (spec,) if part.suite not in known.suites]
    if not unseen:
        return ()
    others = [name for name, each in family.published.items() if set(unseen) <= set(each.suites)]
    advice = f" policy.path={others[-1]} was." if others else ""
    return (f"The checkpoint was not trained on {', '.join(unseen)}.{advice}",)


def no_conventions_error(source: str, spec: EnvSpec) -> MissingConventions:
    return MissingConventions(
        f"{source} does not say what its cameras, state and actions mean, and there is no usual "
        f"answer for {spec.choice}. Give policy.conventions=FILE or a preset; docs/conventions.md has both. "
        "`vla-rl doctor` with the same settings drafts a file."
    )


def no_cameras_error(name: str) -> InputError:
    return InputError(f"{name} needs a camera, and is given none. policy=mini_blind learns from the state alone.")


def _with_settings(stored: StoredPipeline, settings: dict[str, dict[str, object]]) -> StoredPipeline:
    changed = replace(stored, description=copy.deepcopy(stored.description))
    for step in settings.keys() & changed.steps.keys():
        changed.steps[step]["config"] = settings[step]
    return changed


def _match_cameras(checkpoint: LeRobotCheckpoint, conventions: Conventions) -> tuple[list[str], list[str]]:
    """Return the model's cameras that get frames, and those that get none but are not declared empty."""
    real, fed = checkpoint.cameras, checkpoint.input_cameras(conventions)
    if not fed:
        raise no_cameras_error(checkpoint.name)
    if len(set(fed)) < len(fed) or not set(fed) <= set(real):
        raise InputError(
            f"The conventions feed the cameras {', '.join(fed)}, but {checkpoint.name} has "
            f"{', '.join(real) or 'none'}. Give policy.conventions= a file in which each camera's `key` is a "
            "different one of those; see docs/conventions.md."
        )
    masked = [key for key in real if key not in fed]
    if masked and not checkpoint.family.masks_cameras:
        raise InputError(
            f"{checkpoint.name} needs frames for {', '.join(masked)}, and the conventions feed only "
            f"{', '.join(fed)}. Give policy.conventions= a file with every camera; see docs/conventions.md."
        )
    return fed, masked


def _check_sizes(checkpoint: LeRobotCheckpoint, state_size: int, action_size: int) -> None:
    config = checkpoint.config
    sizes = (config["max_state_dim"], config["max_action_dim"]) if checkpoint.family.padded else None
    padded, padded_action = sizes or (state_size, action_size)
    action = config["output_features"].get(ACTION, {}).get("shape")
    state = config["input_features"].get(STATE, {}).get("shape", [padded])
    advice = "Choose a policy.path= that was trained for this simulator, or correct policy.conventions=."
    for key, size, limit in (("max_state_dim", state_size, padded), ("max_action_dim", action_size, padded_action)):
        if size > limit:
            raise InputError(f"{checkpoint.name} holds at most {limit} numbers ({key}), and {size} are given. {advice}")
    if action != [action_size]:
        raise InputError(
            f"{checkpoint.name} has actions of shape {action}; the simulator takes {action_size} numbers. " + advice
        )
    # A fine-tune of a base model keeps the base's shape, padded or not; its statistics show the true size.
    measured = {values.numel() for values in checkpoint.preprocessor.statistics(NORMALIZE, STATE).values()}
    if not (state in ([state_size], [padded]) or (sizes and state_size in measured - {1})):
        raise InputError(
            f"{checkpoint.name} has a state of shape {state}, and the conventions give {state_size} numbers. " + advice
        )


def _check_relative_actions(checkpoint: LeRobotCheckpoint, state_size: int, action_size: int) -> None:
    subtracts = bool(checkpoint.preprocessor.settings(RELATIVE).get("enabled"))
    adds = bool(checkpoint.postprocessor.settings(ABSOLUTE).get("enabled"))
    if subtracts != adds or (checkpoint.config.get("use_relative_actions") and not adds):
        raise InputError(
            f"The files of {checkpoint.name} disagree on whether actions are relative to the state. "
            f"`use_relative_actions`, {RELATIVE} and {ABSOLUTE} must be enabled together."
        )
    if adds and state_size < action_size:
        raise InputError(
            f"{checkpoint.name} adds the state to its {action_size} action coordinates, but the conventions' "
            f"state has only {state_size}. Correct `state` in policy.conventions=."
        )


def _check_statistics(pipeline: StoredPipeline, step: str, key: str, kind: str, size: int) -> None:
    """Require valid statistics for `key`, since LeRobot silently skips a feature for which it finds none."""
    settings, mode = pipeline.settings(step), pipeline.mode(step, kind)
    if mode == "IDENTITY":
        return
    if mode not in STATISTICS:
        raise InputError(f"{pipeline.path} normalises {key} by {mode}, not one of {', '.join(STATISTICS)}.")
    tensors = pipeline.tensors.get(step, {})
    names = [f"{key}.{statistic}" for statistic in STATISTICS[mode]]
    advice = "A base model has no statistics: fine-tune it on this robot's demonstrations with `vla-rl sft` first."
    if missing := [name for name in names if name not in tensors]:
        present = sorted({name.rpartition(".")[0] for name in tensors})
        raise InputError(
            f"{pipeline.path} normalises {key} by {mode}, but its statistics lack {', '.join(missing)} "
            f"(they cover: {', '.join(present) or 'nothing'}). {advice}"
        )
    for listing in ("features", "normalize_observation_keys"):
        if key != ACTION and settings.get(listing) is not None and key not in settings[listing]:
            raise InputError(f"{pipeline.path} would skip {key}: {step} lacks it in `{listing}`. Add it.")
    for name in names:
        if tensors[name].numel() != size or not tensors[name].isfinite().all():
            raise InputError(
                f"The statistic {name} of {pipeline.path} must be {size} finite numbers, but it is "
                f"{[round(value, 4) for value in tensors[name].flatten().tolist()]}. "
                "Choose a policy.path= that was trained for this simulator, or correct policy.conventions=."
            )
