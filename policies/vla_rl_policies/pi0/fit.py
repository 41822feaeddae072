"""Whether a checkpoint, its conventions and an environment agree."""

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl_policies.pi0.checkpoint import Checkpoint
from vla_rl_policies.pi0.pipeline import (
    ABSOLUTE,
    ACTION,
    NORMALIZE,
    RELATIVE,
    RENAME,
    STATE,
    UNNORMALIZE,
    StoredPipeline,
)

_EMPTY_CAMERA = "observation.images.empty_camera_"
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def check_fit(checkpoint: Checkpoint, conventions: Conventions, spec: EnvSpec) -> tuple[str, ...]:
    """Refuse what cannot work, and return caveats about what can."""
    conventions.check(spec)
    state_size, action_size = conventions.state_size(spec), conventions.action.size
    fed, masked = _match_cameras(checkpoint, conventions)
    _check_sizes(checkpoint, state_size, action_size)
    _check_relative_actions(checkpoint, state_size, action_size)
    for key in fed:
        _check_statistics(checkpoint.preprocessor, NORMALIZE, key, "VISUAL", 3)
    _check_statistics(checkpoint.preprocessor, NORMALIZE, STATE, "STATE", state_size)
    _check_statistics(checkpoint.preprocessor, NORMALIZE, ACTION, "ACTION", action_size)
    _check_statistics(checkpoint.postprocessor, UNNORMALIZE, ACTION, "ACTION", action_size)
    return tuple(
        f"The checkpoint's camera {key} gets no frames and is masked. It must have been trained so." for key in masked
    )


def _match_cameras(checkpoint: Checkpoint, conventions: Conventions) -> tuple[list[str], list[str]]:
    """The model's cameras that get frames, and those that do not although they are not declared empty."""
    features = checkpoint.config["input_features"]
    cameras = [key for key, feature in features.items() if feature["type"] == "VISUAL"]
    real = [key for key in cameras if not key.startswith(_EMPTY_CAMERA)]
    renames = checkpoint.preprocessor.settings(RENAME).get("rename_map") or {}
    fed = [renames.get(camera.key, camera.key) for camera in conventions.cameras.values()]
    if not fed or len(set(fed)) < len(fed) or not set(fed) <= set(real):
        raise InputError(
            f"The conventions feed the cameras {', '.join(fed) or '(none)'}, but {checkpoint.name} has "
            f"{', '.join(real) or 'none'}. Give policy.conventions= a file in which each camera's `key` is a "
            "different one of those; see docs/pi0.md."
        )
    return fed, [key for key in real if key not in fed]


def _check_sizes(checkpoint: Checkpoint, state_size: int, action_size: int) -> None:
    config = checkpoint.config
    padded = config["max_state_dim"]
    action = config["output_features"].get(ACTION, {}).get("shape")
    state = config["input_features"].get(STATE, {}).get("shape", [padded])
    advice = "Choose a policy.path= that was trained for this simulator, or correct policy.conventions=."
    if action != [action_size] or action_size > config["max_action_dim"]:
        raise InputError(
            f"{checkpoint.name} has actions of shape {action}; the simulator takes {action_size} numbers. " + advice
        )
    # A fine-tune of the base model keeps the base's padded shape; its statistics show the true size.
    if state not in ([state_size], [padded]) or state_size > padded:
        raise InputError(
            f"{checkpoint.name} has a state of shape {state}, and the conventions give {state_size} numbers. " + advice
        )


def _check_relative_actions(checkpoint: Checkpoint, state_size: int, action_size: int) -> None:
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
    """LeRobot passes a feature through unchanged when it finds no statistics for it."""
    settings = pipeline.settings(step)
    mode = settings.get("norm_map", {}).get(kind, "IDENTITY")
    if mode == "IDENTITY":
        return
    if mode not in _STATISTICS:
        raise InputError(f"{pipeline.path} normalises {key} by {mode}, not one of {', '.join(_STATISTICS)}.")
    tensors = pipeline.tensors.get(step, {})
    names = [f"{key}.{statistic}" for statistic in _STATISTICS[mode]]
    advice = "Use a checkpoint that was fine-tuned on this robot's data; a base model has no statistics."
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
