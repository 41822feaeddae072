"""Whether a checkpoint, its conventions and an environment agree."""

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl_policies.lerobot.checkpoint import Checkpoint
from vla_rl_policies.lerobot.pipeline import (
    ABSOLUTE,
    ACTION,
    NORMALIZE,
    RELATIVE,
    STATE,
    STATISTICS,
    UNNORMALIZE,
    StoredPipeline,
)
from vla_rl_policies.lerobot.statistics import is_base


def check_fit(checkpoint: Checkpoint, conventions: Conventions, spec: EnvSpec) -> tuple[str, ...]:
    """Refuse what cannot work, and return caveats about what can."""
    conventions.conversion(spec)
    state_size, action_size = conventions.state_size(spec), conventions.action.size
    if is_base(checkpoint):  # its cameras and sizes are placeholders too, but this is the cause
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


def no_cameras(name: str) -> InputError:
    return InputError(f"{name} needs a camera, and is given none. policy=mini_blind learns from the state alone.")


def _match_cameras(checkpoint: Checkpoint, conventions: Conventions) -> tuple[list[str], list[str]]:
    """The model's cameras that get frames, and those that do not although they are not declared empty."""
    real, fed = checkpoint.cameras, checkpoint.fed_cameras(conventions)
    if not fed:
        raise no_cameras(checkpoint.name)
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


def _check_sizes(checkpoint: Checkpoint, state_size: int, action_size: int) -> None:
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
