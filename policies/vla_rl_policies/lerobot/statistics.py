"""Normalisation statistics: giving them to a base model, and finding constant coordinates."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Conventions
from vla_rl.policy import Motion
from vla_rl_policies.lerobot.checkpoint import EMPTY_CAMERA, Checkpoint
from vla_rl_policies.lerobot.pipeline import ACTION, NORMALIZE, RELATIVE, STATE, STATISTICS, UNNORMALIZE, StoredPipeline

Statistics = Mapping[str, Tensor]
"""Of one feature, by the names in `STATISTICS`."""

_QUANTILES = {"min": 0.0, "q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99, "max": 1.0}
_LEAST_ACTION_SPREAD = 1e-4  # a constant action stays at its value, whatever the head gives
_LEAST_STATE_SPREAD = 1e-2  # a centimetre or half a degree: a state that was constant may move later
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}  # LeRobot's trainer uses these too


def is_base(checkpoint: Checkpoint) -> bool:
    """Whether it normalises states or actions, but has no statistics of either."""
    stored = checkpoint.preprocessor
    normalises = any(stored.mode(NORMALIZE, kind) != "IDENTITY" for kind in ("STATE", "ACTION"))
    return normalises and not {name.rpartition(".")[0] for name in stored.tensors.get(NORMALIZE, {})} & {STATE, ACTION}


def constant_actions(preprocessor: StoredPipeline) -> Tensor:
    """bool `[D]`: the action coordinates that hardly varied in the training data."""
    names = STATISTICS.get(preprocessor.mode(NORMALIZE, "ACTION"))
    if names is None:
        return torch.tensor(False)
    first, second = (preprocessor.tensors[NORMALIZE][f"{ACTION}.{name}"].flatten() for name in names)
    return (second if names[1] == "std" else (second - first) / 2) < 2 * _LEAST_ACTION_SPREAD


def centred(mean: Sequence[float], spread: Sequence[float]) -> Statistics:
    """Statistics that map `mean` ± `spread` to ±1, however they are used."""
    centre, scale = torch.tensor(mean, dtype=torch.float32), torch.tensor(spread, dtype=torch.float32)
    ends = {name: centre + (scale if level > 0.5 else -scale) for name, level in _QUANTILES.items()}
    return {"mean": centre, "std": scale, **ends}


def measure(checkpoint: Checkpoint, conventions: Conventions, motions: Sequence[Motion]) -> dict[str, Statistics]:
    """The statistics of `STATE` and `ACTION` as the normaliser meets them."""
    states = [conventions.state_vector(motion.observation) for motion in motions]
    actions = [motion.actions for motion in motions]
    relative = checkpoint.preprocessor.settings(RELATIVE)
    if relative.get("enabled") and states[0].shape[1] >= conventions.action.size:
        mask = _relative_mask(relative, conventions.action.size)
        actions = [
            moves[ahead:] - mask * state[: len(moves) - ahead, : len(mask)]
            for state, moves in zip(states, actions, strict=True)
            for ahead in range(min(checkpoint.horizon, len(moves)))
        ]
    return {STATE: _describe(states, _LEAST_STATE_SPREAD), ACTION: _describe(actions, _LEAST_ACTION_SPREAD)}


def with_statistics(checkpoint: Checkpoint, conventions: Conventions, measured: Mapping[str, Statistics]) -> Checkpoint:
    """A base model made over for one robot, as LeRobot's trainer does: its cameras, sizes and statistics."""
    fed, inputs = checkpoint.fed_cameras(conventions), dict(checkpoint.config["input_features"])
    if checkpoint.cameras and checkpoint.family.masks_cameras and not set(fed) <= set(checkpoint.cameras):
        empty = {key: feature for key, feature in inputs.items() if key.startswith(EMPTY_CAMERA)}
        inputs = dict.fromkeys(fed, inputs[checkpoint.cameras[0]]) | empty
    inputs[STATE] = {"type": "STATE", "shape": [len(measured[STATE]["mean"])]}
    outputs = {ACTION: {"type": "ACTION", "shape": [len(measured[ACTION]["mean"])]}}

    image = {**centred([0.5] * 3, [0.5] * 3), **{name: torch.tensor(values) for name, values in _IMAGENET.items()}}
    images = {key: {name: values.view(3, 1, 1) for name, values in image.items()} for key in fed}
    return replace(
        checkpoint,
        config={**checkpoint.config, "input_features": inputs, "output_features": outputs},
        preprocessor=_fill(checkpoint.preprocessor, NORMALIZE, inputs | outputs, {**images, **measured}),
        postprocessor=_fill(checkpoint.postprocessor, UNNORMALIZE, outputs, {ACTION: measured[ACTION]}),
    )


def _fill(
    stored: StoredPipeline, step: str, features: dict[str, Any], statistics: Mapping[str, Statistics]
) -> StoredPipeline:
    tensors = {f"{key}.{name}": values.clone() for key, each in statistics.items() for name, values in each.items()}
    filled = StoredPipeline(stored.path, copy.deepcopy(stored.description), {**stored.tensors, step: tensors})
    entry = filled.steps[step]
    entry.setdefault("config", {})["features"] = features
    entry["state_file"] = f"{stored.path.stem}_step_{list(filled.steps).index(step)}_{step}.safetensors"
    return filled


def _describe(parts: Sequence[np.ndarray], least_spread: float) -> Statistics:
    values = np.concatenate(parts).astype(np.float64)
    found = {name: np.quantile(values, level, axis=0) for name, level in _QUANTILES.items()}
    for low, high in (pair for pair in STATISTICS.values() if pair[0] in found):
        widening = np.maximum(least_spread - (found[high] - found[low]) / 2, 0)
        found[low], found[high] = found[low] - widening, found[high] + widening
    found |= {"mean": values.mean(0), "std": np.maximum(values.std(0), least_spread)}
    return {name: torch.from_numpy(numbers).float() for name, numbers in found.items()}


def _relative_mask(settings: dict[str, Any], size: int) -> np.ndarray:
    from lerobot.processor import RelativeActionsProcessorStep

    return np.array(RelativeActionsProcessorStep(**settings)._build_mask(size))
