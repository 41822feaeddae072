"""A LeRobot checkpoint's normalisation statistics: setting a base model's, and replacing those that do not fit."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.policy import Motion
from vla_rl_policies.lerobot.checkpoint import (
    ACTION,
    EMPTY_CAMERA,
    NORMALIZE,
    RELATIVE,
    STATE,
    STATE_PROMPT,
    STATISTICS,
    UNNORMALIZE,
    LeRobotCheckpoint,
    StoredPipeline,
)
from vla_rl_policies.statistics import MAX_NORMALISED, MIN_ACTION_SPREAD, QUANTILES, FeatureSamples

Statistics = Mapping[str, Tensor]
"""The statistics of one feature, by names such as `mean`."""

_ROUNDING = 1e-6
_KINDS = {STATE: "STATE", ACTION: "ACTION"}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}  # LeRobot's trainer uses these too


def is_base_model(checkpoint: LeRobotCheckpoint) -> bool:
    """Whether the checkpoint normalises states or actions, but has statistics for neither."""
    stored = checkpoint.preprocessor
    normalises = any(stored.mode(NORMALIZE, kind) != "IDENTITY" for kind in _KINDS.values())
    return normalises and not (stored.statistics(NORMALIZE, STATE) or stored.statistics(NORMALIZE, ACTION))


def action_limits(preprocessor: StoredPipeline) -> Tensor:
    """The bound `[D]` on each normalised action coordinate. It is finite only for those that hardly varied.

    LeRobot divides a constant coordinate by 1e-8, so without a bound the least deviation would swamp a loss.
    """
    if (scaling := _scaling(preprocessor, ACTION)) is None:
        return torch.tensor(math.inf)
    limits = np.select([scaling[1] < _ROUNDING, scaling[1] < 2 * MIN_ACTION_SPREAD], [1.0, MAX_NORMALISED], math.inf)
    return torch.from_numpy(limits).float()


def centred(mean: ArrayLike, spread: ArrayLike) -> Statistics:
    """Statistics that map `mean` ± `spread` to ±1 in every normalisation mode."""
    centre, scale = torch.tensor(mean, dtype=torch.float32), torch.tensor(spread, dtype=torch.float32)
    ends = {name: centre + (scale if level > 0.5 else -scale) for name, level in QUANTILES.items()}
    return {"mean": centre, "std": scale, **ends}


def demonstration_samples(
    checkpoint: LeRobotCheckpoint, conventions: Conventions, spec: EnvSpec, motions: Sequence[Motion]
) -> dict[str, FeatureSamples]:
    """The demonstrations' `STATE` and `ACTION` values as they reach the normaliser, relative if the model's are."""
    to_policy = conventions.conversion(spec).inverse
    actions = [to_policy(motion.actions) for motion in motions]
    if conventions.state_size(spec) >= conventions.action.size:
        mask = relative_mask(checkpoint.preprocessor, conventions.action.size)
        if mask.any():
            states = [conventions.state_vector(motion.observation) for motion in motions]
            actions = [
                moves[ahead:] - mask * state[: len(moves) - ahead, : len(mask)]
                for state, moves in zip(states, actions, strict=True)
                for ahead in range(min(checkpoint.horizon, len(moves)))
            ]
    state_bound = 1.0 if STATE_PROMPT in checkpoint.preprocessor.steps else math.inf  # the ends of π0.5's bins
    return {
        STATE: FeatureSamples.of_states(motions, conventions, spec, state_bound),
        ACTION: FeatureSamples.of_actions(actions, conventions, checkpoint.family.action_bound(checkpoint.config)),
    }


def measure_statistics(samples: FeatureSamples) -> Statistics:
    return {name: torch.from_numpy(numbers).float() for name, numbers in samples.measure().items()}


def with_statistics(
    checkpoint: LeRobotCheckpoint, conventions: Conventions, measured: Mapping[str, Statistics]
) -> LeRobotCheckpoint:
    """Give a base model the cameras, sizes and `measured` statistics of one robot, as LeRobot's trainer does."""
    fed, inputs = checkpoint.input_cameras(conventions), dict(checkpoint.config["input_features"])
    has_slots = checkpoint.family.masks_cameras and set(fed) <= set(checkpoint.cameras)
    if checkpoint.cameras and fed and not (has_slots or checkpoint.fixed_cameras):
        empty = {key: feature for key, feature in inputs.items() if key.startswith(EMPTY_CAMERA)}
        inputs = dict.fromkeys(fed, inputs[checkpoint.cameras[0]]) | empty
    inputs[STATE] = {"type": "STATE", "shape": [len(measured[STATE]["mean"])]}
    outputs = {ACTION: {"type": "ACTION", "shape": [len(measured[ACTION]["mean"])]}}

    usual = {**centred([0.5] * 3, [0.5] * 3), **{name: torch.tensor(values) for name, values in _IMAGENET.items()}}
    trained = (checkpoint.preprocessor.statistics(NORMALIZE, key) for key in checkpoint.cameras)
    image = next(filter(None, trained), {name: values.view(3, 1, 1) for name, values in usual.items()})
    images = {key: checkpoint.preprocessor.statistics(NORMALIZE, key) or image for key in fed}
    return replace(
        checkpoint,
        config={**checkpoint.config, "input_features": inputs, "output_features": outputs},
        preprocessor=_fill(checkpoint.preprocessor, NORMALIZE, inputs | outputs, {**images, **measured}),
        postprocessor=_fill(checkpoint.postprocessor, UNNORMALIZE, outputs, {ACTION: measured[ACTION]}),
    )


def refit_statistics(
    checkpoint: LeRobotCheckpoint, demonstrated: Mapping[str, FeatureSamples]
) -> tuple[LeRobotCheckpoint, tuple[str, ...]]:
    """Measure again the coordinates whose statistics do not fit the demonstrations, with caveats that name them."""
    caveats: tuple[str, ...] = ()
    changed: dict[str, Tensor] = {}
    for key, samples in demonstrated.items():
        if (scaling := _scaling(checkpoint.preprocessor, key)) is None:
            continue
        caveats += samples.caveats(*scaling)
        if (misfits := torch.from_numpy(samples.misfits(*scaling))).any():
            stored = checkpoint.preprocessor.statistics(NORMALIZE, key)
            for name, new in measure_statistics(samples).items():
                changed[f"{key}.{name}"] = torch.where(misfits, new, stored.get(name, new).float().view_as(new))
    if not changed:
        return checkpoint, caveats

    def updated(stored: StoredPipeline, step: str) -> StoredPipeline:
        tensors = stored.tensors[step] | {name: tensor.clone() for name, tensor in changed.items()}
        return replace(stored, tensors=stored.tensors | {step: tensors})

    before, after = updated(checkpoint.preprocessor, NORMALIZE), updated(checkpoint.postprocessor, UNNORMALIZE)
    return replace(checkpoint, preprocessor=before, postprocessor=after), caveats


def statistics_in_use(checkpoint: LeRobotCheckpoint, cameras: Sequence[str]) -> list[object]:
    """The statistics that normalise each input and the actions, and that unnormalise the actions, as JSON values."""
    before, after = checkpoint.preprocessor, checkpoint.postprocessor
    uses = [(before, NORMALIZE, key, _KINDS.get(key, "VISUAL")) for key in (*cameras, STATE, ACTION)]
    found: list[object] = []
    for stored, step, key, kind in (*uses, (after, UNNORMALIZE, ACTION, "ACTION")):
        names, tensors = STATISTICS.get(stored.mode(step, kind), ()), stored.statistics(step, key)
        found.append({name: tensors[name].float().flatten().tolist() for name in names})
    return found


def relative_mask(preprocessor: StoredPipeline, size: int) -> np.ndarray:
    """bool `[size]`: the action coordinates from which the state is subtracted."""
    settings = preprocessor.settings(RELATIVE)
    if not settings.get("enabled"):
        return np.zeros(size, bool)

    from lerobot.processor import RelativeActionsProcessorStep

    return np.array(RelativeActionsProcessorStep(**settings)._build_mask(size))


def _scaling(preprocessor: StoredPipeline, key: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The value that normalises to 0, and the distance from it that normalises to 1."""
    names = STATISTICS.get(preprocessor.mode(NORMALIZE, _KINDS[key]))
    if names is None:
        return None
    first, second = (preprocessor.statistics(NORMALIZE, key)[name].double().flatten().numpy() for name in names)
    return (first, second) if names[1] == "std" else ((first + second) / 2, (second - first) / 2)


def _fill(
    stored: StoredPipeline, step: str, features: dict[str, Any], statistics: Mapping[str, Statistics]
) -> StoredPipeline:
    tensors = {f"{key}.{name}": values.clone() for key, each in statistics.items() for name, values in each.items()}
    filled = StoredPipeline(stored.path, copy.deepcopy(stored.description), {**stored.tensors, step: tensors})
    entry = filled.steps[step]
    entry.setdefault("config", {})["features"] = features
    entry["config"].pop("normalize_observation_keys", None)
    entry["state_file"] = f"{stored.path.stem}_step_{list(filled.steps).index(step)}_{step}.safetensors"
    return filled
