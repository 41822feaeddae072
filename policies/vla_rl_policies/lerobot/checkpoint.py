"""Reading a LeRobot checkpoint's config, processor pipelines and manifest, without importing LeRobot."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.hub import split_reference
from vla_rl.policy import MANIFEST, Source, find_folder, find_repository, list_files, require_kind, require_weights
from vla_rl.storage import damaged, read_json, read_tensors, write_json, write_text
from vla_rl_policies.lora import ADAPTER_WEIGHTS, ADAPTERS, peft_base_model
from vla_rl_policies.precision import PRECISIONS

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
"""The statistics that each normalisation mode needs."""

# Any other step might be random, keep state between calls, or change actions in a way that `from_env` cannot invert.
_SUPPORTED = {PREPROCESSOR: (RENAME, BATCH, MOVE, RELATIVE, NORMALIZE), POSTPROCESSOR: (UNNORMALIZE, ABSOLUTE, MOVE)}
_REQUIRED = {PREPROCESSOR: (NORMALIZE,), POSTPROCESSOR: (UNNORMALIZE,)}

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
EMPTY_CAMERA = "observation.images.empty_camera_"

_SMALL_FILES = ("*.json", "policy_*.safetensors", "tokenizer/*")
_WEIGHT_FILES = (WEIGHTS, ADAPTERS, ADAPTER_WEIGHTS)

BUFFERS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")

_SMOLVLA_TOKENS = 48


@dataclass(frozen=True)
class PublishedCheckpoint:
    """Facts about a checkpoint on the Hub that its files do not state."""

    conventions: Conventions
    suites: tuple[str, ...]  # that it was trained on
    old_lerobot: bool = False


@dataclass(frozen=True)
class DefaultCheckpoint:
    """The checkpoint that is used without `policy.path`, with the settings for that simulator or suite."""

    name: str
    chunk: int
    denoising_steps: int


@dataclass(frozen=True)
class Family:
    """Declares how one of LeRobot's policy types differs. Fields that end in `_key` name entries of config.json."""

    kind: str  # LeRobot's `type`, and our `policy=` choice
    horizon_key: str = "chunk_size"
    steps_keys: tuple[str, ...] = ("num_inference_steps",)  # the first not null gives the denoising steps
    history_key: str | None = None  # with n observations, the first n - 1 actions lie in the past
    padded: bool = True  # states and actions are padded to `max_state_dim` and `max_action_dim`
    masks_cameras: bool = True  # it can act while a camera gets no frames
    clips: bool = False  # its `clip_sample` bounds the actions that it can give
    resizable: str = r"\.(state|action_in|action_out)_proj\."  # weights whose shapes depend on the robot
    prompt_steps: tuple[str, ...] = ()  # the processor steps that may write its prompt; none: it reads no text
    tokenizer_advice: str = "Give policy.tokenizer= a folder that holds the checkpoint's tokenizer."
    published: Mapping[str, PublishedCheckpoint] = field(default_factory=dict)  # by Hub name
    defaults: Mapping[str, DefaultCheckpoint] = field(default_factory=dict)  # by SIMULATOR/SUITE, else by simulator

    @property
    def advice(self) -> str:
        return (
            f"Give policy.path= a {self.kind} checkpoint, "
            f"or try the same code on small random weights with policy={self.kind}_tiny."
        )

    def find_published(self, source: str | None) -> PublishedCheckpoint | None:
        """Look up a Hub name, ignoring its revision."""
        return self.published.get(split_reference(source or "")[0])

    def default(self, spec: EnvSpec) -> DefaultCheckpoint:
        if found := self.defaults.get(f"{spec.simulator}/{spec.suite}") or self.defaults.get(spec.simulator):
            return found
        if not self.defaults:
            raise InputError(f"policy={self.kind} has no default checkpoint. {self.advice}")
        raise InputError(f"No published {self.kind} checkpoint fits {spec.choice}. {self.advice}")

    def steps_key(self, config: Mapping[str, Any]) -> str:
        return next((key for key in self.steps_keys if config.get(key) is not None), self.steps_keys[0])

    def action_bound(self, config: Mapping[str, Any]) -> float:
        """The bound to which the model clips its normalised actions. The defaults are LeRobot's."""
        return config.get("clip_sample_range", 1.0) if self.clips and config.get("clip_sample", True) else math.inf

    def lead(self, config: Mapping[str, Any]) -> int:
        """The number of predicted actions that lie in the past, and so are not executed."""
        return config[self.history_key] - 1 if self.history_key else 0

    def count_keys(self, config: Mapping[str, Any]) -> list[str]:
        """The entries of `config` that must be positive whole numbers."""
        keys = [self.horizon_key, "n_action_steps", self.steps_key(config), self.history_key]
        return [key for key in keys if key] + (["max_state_dim", "max_action_dim"] if self.padded else [])


@dataclass(frozen=True)
class StoredPipeline:
    """A LeRobot processor pipeline as it is stored: a list of steps, and their statistics."""

    path: Path
    description: dict[str, Any]  # the file's content
    tensors: dict[str, dict[str, Tensor]]  # by step

    @classmethod
    def from_steps(
        cls, path: Path, steps: dict[str, Any], normaliser: str, statistics: dict[str, Tensor]
    ) -> "StoredPipeline":
        """Build a pipeline from `steps`, which maps names to settings. Errors about it will name `path`."""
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
        """The config of `step`, or an empty one if the pipeline has no such step."""
        return self.steps.get(step, {}).get("config", {})

    def statistics(self, step: str, feature: str) -> dict[str, Tensor]:
        """The statistics that `step` holds for `feature`, by names such as `mean`."""
        split = {name.rpartition("."): tensor for name, tensor in self.tensors.get(step, {}).items()}
        return {name: tensor for (key, _, name), tensor in split.items() if key == feature}

    def mode(self, step: str, kind: str) -> str:
        """How `step` normalises features of the type `kind`."""
        return self.settings(step).get("norm_map", {}).get(kind, "IDENTITY")


@dataclass(frozen=True)
class LeRobotManifest:
    """The content of vla_rl.json: what LeRobot's files cannot state. Its `caveats` are saved with the weights."""

    conventions: Conventions
    chunk: int
    denoising_steps: int
    precision: str
    caveats: tuple[str, ...]
    # A π model from LeRobot up to 0.4.4, which padded frames with -3 and wrote π0.5's padded state into the prompt.
    old_lerobot: bool = False
    # A π model that was trained with rotary frequencies in bfloat16, although its config now says float32.
    rounded_rotary: bool = False

    def write(self, folder: Path, kind: str) -> None:
        write_json(folder / MANIFEST, {"kind": kind, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "LeRobotManifest | None":
        path = folder / MANIFEST
        if not path.exists():
            return None
        values = read_json(path, "conventions", "chunk", "denoising_steps", "precision", "caveats")
        _require_counts(path, values, ("chunk", "denoising_steps"))
        if values["precision"] not in PRECISIONS or not isinstance(values["caveats"], list):
            raise damaged(path, "its precision or caveats are not valid")
        conventions = Conventions.from_dict(values["conventions"], str(path))
        flags = {key: values.get(key, False) for key in ("old_lerobot", "rounded_rotary")}
        for key, value in flags.items():
            if not isinstance(value, bool):
                raise damaged(path, f"{key} is {value!r}, not true or false")
        caveats = tuple(values["caveats"])
        return cls(conventions, values["chunk"], values["denoising_steps"], values["precision"], caveats, **flags)


@dataclass(frozen=True)
class LeRobotCheckpoint:
    """All of a checkpoint but its weights."""

    fixed_cameras: ClassVar[bool] = False  # whether the file layout fixes the cameras' names
    one_width: ClassVar[bool] = False  # whether the file layout pads states and actions to the same size

    family: Family
    source: str | None  # as `policy.path` gave it; None for generated weights
    folder: Path
    config: dict[str, Any]  # LeRobot's
    preprocessor: StoredPipeline
    postprocessor: StoredPipeline
    manifest: LeRobotManifest | None  # None: another library wrote the folder
    prompt_state_size: int | None = field(default=None, kw_only=True)  # a state in the prompt is padded to this

    @classmethod
    def find(cls, source: str, family: Family) -> "LeRobotCheckpoint":
        """Read a folder or a Hub repository, without downloading its weights."""
        folder = find_small_files(source, family)
        config = read_json(folder / CONFIG, "input_features", "output_features")
        _require_counts(folder / CONFIG, config, family.count_keys(config))
        for key in ("input_features", "output_features"):
            if not _are_features(config[key]):
                raise damaged(folder / CONFIG, f"{key} must give each feature's type and shape")
        if (folder / PREPROCESSOR).exists():
            before, after = (StoredPipeline.read(folder, name, family) for name in (PREPROCESSOR, POSTPROCESSOR))
        else:
            before, after = pipelines_in_weights(_find_weights(source, family.advice), config, family)
        return cls(family, source, folder, config, before, after, LeRobotManifest.read(folder))

    @property
    def name(self) -> str:
        return self.source or f"{self.family.kind}_tiny"

    @property
    def horizon(self) -> int:
        return self.config[self.family.horizon_key]

    @property
    def cameras(self) -> list[str]:
        """The model's cameras in its own order, without those that are declared empty."""
        features = self.config["input_features"]
        return [key for key in features if features[key]["type"] == "VISUAL" and not key.startswith(EMPTY_CAMERA)]

    def input_cameras(self, conventions: Conventions) -> list[str]:
        """The model's key for each camera of `conventions`, after the preprocessor's renaming."""
        renames = self.preprocessor.settings(RENAME).get("rename_map") or {}
        return [renames.get(camera.key, camera.key) for camera in conventions.cameras.values()]

    @property
    def is_peft(self) -> bool:
        """Whether the checkpoint holds only a PEFT adapter, whose base model is stored elsewhere."""
        files = list_files(self.source or str(self.folder))
        return WEIGHTS not in files and ADAPTER_WEIGHTS in files

    def find_weights(self) -> Path:
        """Download the weights and any adapters, and return the path of the weights (a PEFT adapter's base model's)."""
        source = self.source or str(self.folder)
        if not self.is_peft:
            return _find_weights(source, self.family.advice)
        return _find_weights(*peft_base_model(find_folder(source, _WEIGHT_FILES, self.family.advice)))

    def sources(self) -> tuple[Source, ...]:
        files = (*_SMALL_FILES, *_WEIGHT_FILES)
        return (Source("path", "the checkpoint", self.source, files),) if self.source else ()

    def write_config(self, folder: Path) -> None:
        # LeRobot refuses a config with a key that it does not know, such as our format version.
        write_text(folder / CONFIG, json.dumps(self.config, indent=2) + "\n")


def find_small_files(source: str, family: Family) -> Path:
    """Download all of `source` but its weights, check that it holds a policy of `family`, and return its folder."""
    folder = find_folder(source, _SMALL_FILES, family.advice)
    require_kind(source, family.kind)
    return folder


def pipelines_in_weights(path: Path, config: dict[str, Any], family: Family) -> tuple[StoredPipeline, StoredPipeline]:
    """Build the pre- and postprocessor of a checkpoint from before LeRobot 0.4, which stored none.

    Such a checkpoint keeps its statistics as buffers among the weights, in the file `path`.
    """
    buffers = {key: tensor for key, tensor in read_tensors(path, verify=False).items() if key.startswith(BUFFERS)}
    if not buffers or "normalization_mapping" not in config:
        raise InputError(
            f"{path.parent} has no {PREPROCESSOR}, and no statistics among its weights, so its normalisation is "
            "unknown. Copy the files policy_* that were saved with it."
        )
    inputs, outputs, modes = config["input_features"], config["output_features"], config["normalization_mapping"]
    before: dict[str, Any] = {RENAME: {"rename_map": {}}, BATCH: {}}
    if family.prompt_steps:
        length = config.get("tokenizer_max_length", _SMOLVLA_TOKENS)
        before[family.prompt_steps[0]] = {}
        before[TOKENIZE] = {"tokenizer_name": config.get("vlm_model_name"), "max_length": length}
    before[MOVE] = {"device": "cpu"}
    before[NORMALIZE] = {"features": inputs | outputs, "norm_map": modes}
    after = {UNNORMALIZE: {"features": outputs, "norm_map": modes}, MOVE: {"device": "cpu"}}
    of_inputs, of_targets, of_outputs = (_statistics(buffers, prefix, inputs | outputs) for prefix in BUFFERS)
    return (
        StoredPipeline.from_steps(path.with_name(PREPROCESSOR), before, NORMALIZE, of_inputs | of_targets),
        StoredPipeline.from_steps(path.with_name(POSTPROCESSOR), after, UNNORMALIZE, of_outputs),
    )


def _find_weights(source: str, advice: str) -> Path:
    find_repository(source, advice)  # for this advice, if it is absent
    require_weights(source, advice)
    return find_folder(source, _WEIGHT_FILES, advice) / WEIGHTS


def _require_counts(path: Path, values: dict[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if not isinstance(values.get(key), int) or values[key] < 1:
            raise damaged(path, f"{key} is {values.get(key)!r}, not a positive whole number")


def _are_features(features: object) -> bool:
    return isinstance(features, dict) and all(
        isinstance(feature, dict) and "type" in feature and isinstance(feature.get("shape"), list)
        for feature in features.values()
    )


def _statistics(buffers: dict[str, Tensor], prefix: str, features: dict[str, Any]) -> dict[str, Tensor]:
    """Read the buffers under `prefix`, skipping those that LeRobot filled with infinity for lack of a value."""
    found = {}
    for feature in features:
        for name in ("mean", "std", "min", "max"):
            tensor = buffers.get(f"{prefix}buffer_{feature.replace('.', '_')}.{name}")
            if tensor is not None and not tensor.isinf().all():
                found[f"{feature}.{name}"] = tensor.float().clone()
    return found
