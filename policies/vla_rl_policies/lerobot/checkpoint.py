"""A checkpoint folder's small files, read without LeRobot."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from vla_rl.contracts import Conventions
from vla_rl.policy import MANIFEST, Source, find_folder, find_repository, list_files, require_kind, require_weights
from vla_rl.storage import damaged, read_json, write_json, write_text
from vla_rl_policies.lerobot.family import Family
from vla_rl_policies.lerobot.legacy import pipelines_in_weights
from vla_rl_policies.lerobot.pipeline import POSTPROCESSOR, PREPROCESSOR, RENAME, StoredPipeline
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.peft_adapter import ADAPTER_WEIGHTS, base_model
from vla_rl_policies.precision import PRECISIONS

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
EMPTY_CAMERA = "observation.images.empty_camera_"

_SMALL_FILES = ("*.json", "policy_*.safetensors", "tokenizer/*")
_WEIGHT_FILES = (WEIGHTS, ADAPTERS, ADAPTER_WEIGHTS)


@dataclass(frozen=True)
class Manifest:
    """How a policy acts, beyond what LeRobot's files can say. `caveats` stay with the weights."""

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
    def read(cls, folder: Path) -> "Manifest | None":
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
class Checkpoint:
    fixed_cameras: ClassVar[bool] = False  # its layout cannot name other cameras
    one_width: ClassVar[bool] = False  # its layout pads states and actions alike

    family: Family
    source: str | None  # as `policy.path` gave it; None for generated weights
    folder: Path
    config: dict[str, Any]  # LeRobot's
    preprocessor: StoredPipeline
    postprocessor: StoredPipeline
    manifest: Manifest | None  # None: another library wrote the folder
    prompt_state_size: int | None = field(default=None, kw_only=True)  # to which a state in the prompt is padded

    @classmethod
    def find(cls, source: str, family: Family) -> "Checkpoint":
        """Read a folder or a Hub repository, leaving its weights undownloaded."""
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
        return cls(family, source, folder, config, before, after, Manifest.read(folder))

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

    def fed_cameras(self, conventions: Conventions) -> list[str]:
        """The keys under which the model gets the frames of `conventions`."""
        renames = self.preprocessor.settings(RENAME).get("rename_map") or {}
        return [renames.get(camera.key, camera.key) for camera in conventions.cameras.values()]

    @property
    def peft(self) -> bool:
        """Whether it holds only a PEFT adapter, and names the model that this changes."""
        files = list_files(self.source or str(self.folder))
        return WEIGHTS not in files and ADAPTER_WEIGHTS in files

    def find_weights(self) -> Path:
        """`WEIGHTS`, downloaded if need be, with any adapters in `folder`. Of a PEFT adapter: its base model's."""
        source = self.source or str(self.folder)
        if not self.peft:
            return _find_weights(source, self.family.advice)
        return _find_weights(*base_model(find_folder(source, _WEIGHT_FILES, self.family.advice)))

    def sources(self) -> tuple[Source, ...]:
        files = (*_SMALL_FILES, *_WEIGHT_FILES)
        return (Source("path", "the checkpoint", self.source, files),) if self.source else ()

    def write_config(self, folder: Path) -> None:
        # LeRobot refuses a config with a key that it does not know, such as our format version.
        write_text(folder / CONFIG, json.dumps(self.config, indent=2) + "\n")


def find_small_files(source: str, family: Family) -> Path:
    """The folder of `source`, which must hold a policy of `family`."""
    folder = find_folder(source, _SMALL_FILES, family.advice)
    require_kind(source, family.kind)
    return folder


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
