"""A LeRobot processor pipeline as it is stored: a list of steps, and their statistics."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from vla_rl.contracts import InputError
from vla_rl.storage import damaged, read_json, read_tensors
from vla_rl_policies.lerobot.family import Family

PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"

STATE = "observation.state"
ACTION = "action"

RENAME = "rename_observations_processor"
BATCH = "to_batch_processor"
TOKENIZE = "tokenizer_processor"
MOVE = "device_processor"
RELATIVE = "relative_actions_processor"
NORMALIZE = "normalizer_processor"
UNNORMALIZE = "unnormalizer_processor"
ABSOLUTE = "absolute_actions_processor"
STATE_PROMPT = "pi05_prepare_state_tokenizer_processor_step"
_RELATIVE_IN_0_5_1 = "delta_actions_processor"

STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
"""What each way of normalising needs."""

# Another step might be random, keep state between calls or change actions beyond `from_env`'s reach.
_SUPPORTED = {PREPROCESSOR: (RENAME, BATCH, MOVE, RELATIVE, NORMALIZE), POSTPROCESSOR: (UNNORMALIZE, ABSOLUTE, MOVE)}
_REQUIRED = {PREPROCESSOR: (NORMALIZE,), POSTPROCESSOR: (UNNORMALIZE,)}


@dataclass(frozen=True)
class StoredPipeline:
    path: Path
    description: dict[str, Any]  # the file's content
    tensors: dict[str, dict[str, Tensor]]  # by step

    @classmethod
    def of(cls, path: Path, steps: dict[str, Any], normaliser: str, statistics: dict[str, Tensor]) -> "StoredPipeline":
        """As if `path` listed these `steps` with their settings. Errors about it will name `path`."""
        listed = [{"registry_name": name, "config": settings} for name, settings in steps.items()]
        index = list(steps).index(normaliser)
        listed[index]["state_file"] = f"{path.stem}_step_{index}_{normaliser}.safetensors"
        return cls(path, {"name": path.stem, "steps": listed}, {normaliser: statistics})

    @classmethod
    def read(cls, folder: Path, name: str, family: Family) -> "StoredPipeline":
        path = folder / name
        description = read_json(path, "steps")
        steps = description["steps"]
        if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
            raise damaged(path, "`steps` is not a list of steps")
        for step in steps:
            if step.get("registry_name") == _RELATIVE_IN_0_5_1:
                step["registry_name"] = RELATIVE
        names = [str(step.get("registry_name") or step.get("class")) for step in steps]
        supported, required = list(_SUPPORTED[name]), list(_REQUIRED[name])
        if family.prompt_steps and name == PREPROCESSOR:
            supported += [*family.prompt_steps, TOKENIZE]
            required += [TOKENIZE]
        if others := [step for step in names if step not in supported]:
            raise InputError(
                f"{path} has the step {', '.join(others)}, which vla-rl cannot train through. "
                f"It supports {', '.join(supported)}."
            )
        if missing := [step for step in required if step not in names]:
            raise damaged(path, f"it lacks the step {', '.join(missing)}")
        tensors = {
            step["registry_name"]: read_tensors(folder / step["state_file"]) for step in steps if "state_file" in step
        }
        return cls(path, description, tensors)

    @property
    def steps(self) -> dict[str, dict[str, Any]]:
        return {step["registry_name"]: step for step in self.description["steps"]}

    def settings(self, step: str) -> dict[str, Any]:
        """The step's own config; empty if there is no such step."""
        return self.steps.get(step, {}).get("config", {})

    def statistics(self, step: str, feature: str) -> dict[str, Tensor]:
        """By name, such as `mean`."""
        split = {name.rpartition("."): tensor for name, tensor in self.tensors.get(step, {}).items()}
        return {name: tensor for (key, _, name), tensor in split.items() if key == feature}

    def mode(self, step: str, kind: str) -> str:
        """How `step` normalises features of the type `kind`."""
        return self.settings(step).get("norm_map", {}).get(kind, "IDENTITY")
