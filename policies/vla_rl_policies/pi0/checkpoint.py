"""A checkpoint folder's small files, read without LeRobot."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vla_rl.contracts import Conventions, InputError
from vla_rl.policy.folder import MANIFEST, find_folder
from vla_rl.policy.kinds import require_kind
from vla_rl.storage import damaged, read_json, write_json
from vla_rl_policies.pi0.pipeline import POSTPROCESSOR, PREPROCESSOR, StoredPipeline
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.precision import PRECISIONS

KIND = "pi0"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
ADVICE = (
    "Give policy.path= a pi0 checkpoint in LeRobot's layout, "
    "or try the same code on small random weights with policy=pi0_tiny."
)

_SMALL_FILES = ("*.json", "policy_*.safetensors", "tokenizer/*")
_COUNTS = ("chunk_size", "n_action_steps", "num_inference_steps", "max_state_dim", "max_action_dim")


@dataclass(frozen=True)
class Manifest:
    """How a policy acts, beyond what LeRobot's files can say. `caveats` stay with the weights."""

    conventions: Conventions
    chunk: int
    denoising_steps: int
    precision: str
    caveats: tuple[str, ...]

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"kind": KIND, **asdict(self)})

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
        caveats = tuple(values["caveats"])
        return cls(conventions, values["chunk"], values["denoising_steps"], values["precision"], caveats)


@dataclass(frozen=True)
class Checkpoint:
    source: str | None  # as `policy.path` gave it; None for generated weights
    folder: Path
    config: dict[str, Any]  # LeRobot's
    preprocessor: StoredPipeline
    postprocessor: StoredPipeline
    manifest: Manifest | None  # None: another library wrote the folder
    sizes: Sizes | None  # None: LeRobot's own

    @classmethod
    def find(cls, source: str) -> "Checkpoint":
        """Read a folder or a Hub repository, leaving its weights undownloaded."""
        folder = find_folder(source, _SMALL_FILES, ADVICE)
        require_kind(source, KIND)
        config = read_json(folder / CONFIG, "input_features", "output_features")
        before, after = (StoredPipeline.read(folder, name) for name in (PREPROCESSOR, POSTPROCESSOR))
        _require_counts(folder / CONFIG, config, _COUNTS)
        for key in ("input_features", "output_features"):
            if not _are_features(config[key]):
                raise damaged(folder / CONFIG, f"{key} must give each feature's type and shape")
        return cls(source, folder, config, before, after, Manifest.read(folder), Sizes.read(folder))

    @property
    def name(self) -> str:
        return self.source or "pi0_tiny"

    def find_weights(self) -> Path:
        folder = find_folder(self.source, [WEIGHTS], ADVICE) if self.source else self.folder
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"{self.name} has no {WEIGHTS}. {ADVICE}")
        return folder / WEIGHTS


def _require_counts(path: Path, values: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        if not isinstance(values.get(key), int) or values[key] < 1:
            raise damaged(path, f"{key} is {values.get(key)!r}, not a positive whole number")


def _are_features(features: object) -> bool:
    return isinstance(features, dict) and all(
        isinstance(feature, dict) and "type" in feature and isinstance(feature.get("shape"), list)
        for feature in features.values()
    )
