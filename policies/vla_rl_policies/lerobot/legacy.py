"""Checkpoints from before LeRobot 0.4, which have no processors and keep their statistics among the weights."""

from pathlib import Path
from typing import Any

from torch import Tensor

from vla_rl.contracts import InputError
from vla_rl.storage import read_tensors
from vla_rl_policies.lerobot import pipeline
from vla_rl_policies.lerobot.family import Family
from vla_rl_policies.lerobot.pipeline import POSTPROCESSOR, PREPROCESSOR, StoredPipeline

BUFFERS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")

_SMOLVLA_TOKENS = 48


def pipelines_in_weights(path: Path, config: dict[str, Any], family: Family) -> tuple[StoredPipeline, StoredPipeline]:
    """The pre- and postprocessor that LeRobot would make today from `config` and the buffers in the file `path`."""
    buffers = {key: tensor for key, tensor in read_tensors(path, verify=False).items() if key.startswith(BUFFERS)}
    if not buffers or "normalization_mapping" not in config:
        raise InputError(
            f"{path.parent} has no {PREPROCESSOR}, and no statistics among its weights, so its normalisation is "
            "unknown. Copy the files policy_* that were saved with it."
        )
    inputs, outputs, modes = config["input_features"], config["output_features"], config["normalization_mapping"]
    before: dict[str, Any] = {pipeline.RENAME: {"rename_map": {}}, pipeline.BATCH: {}}
    if family.prompt_steps:
        length = config.get("tokenizer_max_length", _SMOLVLA_TOKENS)
        before[family.prompt_steps[0]] = {}
        before[pipeline.TOKENIZE] = {"tokenizer_name": config.get("vlm_model_name"), "max_length": length}
    before[pipeline.MOVE] = {"device": "cpu"}
    before[pipeline.NORMALIZE] = {"features": inputs | outputs, "norm_map": modes}
    after = {pipeline.UNNORMALIZE: {"features": outputs, "norm_map": modes}, pipeline.MOVE: {"device": "cpu"}}
    seen, taught, given = (_statistics(buffers, prefix, inputs | outputs) for prefix in BUFFERS)
    return (
        StoredPipeline.of(path.with_name(PREPROCESSOR), before, pipeline.NORMALIZE, seen | taught),
        StoredPipeline.of(path.with_name(POSTPROCESSOR), after, pipeline.UNNORMALIZE, given),
    )


def _statistics(buffers: dict[str, Tensor], prefix: str, features: dict[str, Any]) -> dict[str, Tensor]:
    """LeRobot filled those that it had not been given with infinity."""
    found = {}
    for feature in features:
        for name in ("mean", "std", "min", "max"):
            tensor = buffers.get(f"{prefix}buffer_{feature.replace('.', '_')}.{name}")
            if tensor is not None and not tensor.isinf().all():
                found[f"{feature}.{name}"] = tensor.float().clone()
    return found
