"""openpi's PyTorch checkpoints, read as if LeRobot had stored them, and written back in their own layout.

A folder holds model.safetensors, perhaps a config.json, and a norm_stats.json in some subfolder. openpi keeps the other
settings in its training code.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Conventions, EnvSpec, InputError, require
from vla_rl.policy import LIBERO, as_trained
from vla_rl.storage import damaged, read_json, write_json, write_text
from vla_rl_policies.images import resize_like_pillow
from vla_rl_policies.lerobot.checkpoint import (
    ABSOLUTE,
    ACTION,
    CONFIG,
    NORMALIZE,
    RELATIVE,
    RENAME,
    STATE,
    STATE_PROMPT,
    TOKENIZE,
    UNNORMALIZE,
    Family,
    LeRobotCheckpoint,
    LeRobotManifest,
    StoredPipeline,
)
from vla_rl_policies.lerobot.compatibility import ASSUMED_LIBERO, env_conventions, no_conventions_error
from vla_rl_policies.pi0.checkpoint import PLAIN_PROMPT, TOKENIZER

TRAINING = "vla_rl_openpi.json"
ASSUMED = "openpi's files do not say how the model was trained, so this is assumed:"

_TYPES = {"statistics": str, "horizon": int, "relative": list, "state_in_prompt": bool}
_DEFAULT_HORIZON = 50
_LIBERO_HORIZONS = {"pi0": 50, "pi05": 10}  # openpi's configs pi0_libero and pi05_libero

NORM_STATS = "norm_stats.json"
NONE = "none"

_FEATURES = {"state": STATE, "actions": ACTION}
# openpi divides by std + 1e-6 or q99 - q01 + 1e-6, and multiplies by the same on the way out.
_EPSILONS = {"mean": 0.0, "std": 1e-6, "q01": 0.0, "q99": 1e-6}

_MODEL = {"action_dim": 32, "paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
_CHUNK, _DENOISING_STEPS = 5, 10  # as in openpi's LIBERO evaluation
_NEW_STATISTICS = f"assets/vla_rl/{NORM_STATS}"
_MEASURED = f"The checkpoint's {NORM_STATS} is absent or not in use, so the statistics are the demonstrations'."
_LORA = "The model was trained with openpi's LoRA. Some versions of its converter drop the adapters without a word."

CAMERAS = tuple(f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist"))

_RENAMES = {
    **{camera.rpartition(".")[2]: camera for camera in CAMERAS},
    **{f"observation.images.{name}": CAMERAS[0] for name in ("image", "scene")},
    **{f"observation.images.{name}": CAMERAS[1] for name in ("image2", "wrist")},
}

IMAGE_SIZE = 224


@dataclass(frozen=True)
class OpenpiSettings:
    """What openpi keeps in its training code: the `policy.openpi_*` settings. None means unknown."""

    statistics: str | None = None
    horizon: int | None = None
    relative: list[int] | None = None
    state_in_prompt: bool | None = None

    @classmethod
    def read(cls, folder: Path) -> "tuple[OpenpiSettings, list[str]]":
        """Return the settings that vla-rl saved in `folder`, if any, and the names of those that were guesses."""
        if not (folder / TRAINING).exists():
            return cls(), []
        values = read_json(folder / TRAINING, *_TYPES, "assumed")
        if wrong := [key for key, kind in {**_TYPES, "assumed": list}.items() if not isinstance(values[key], kind)]:
            raise damaged(folder / TRAINING, f"{wrong[0]} is {values[wrong[0]]!r}")
        return cls(**{key: values[key] for key in _TYPES}), values["assumed"]

    def write(self, folder: Path, assumed: list[str]) -> None:
        write_json(folder / TRAINING, {**asdict(self), "assumed": assumed})

    def over(self, other: "OpenpiSettings") -> "OpenpiSettings":
        """These settings, with each unknown one taken from `other`."""
        return OpenpiSettings(**{**asdict(other), **self.known()})

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def agrees_with(self, other: "OpenpiSettings") -> set[str]:
        """The names of the settings that `other` knows, and that have the same value here."""
        return {name for name, value in other.known().items() if getattr(self, name) == value}

    def complete(
        self, kind: str, source: str, spec: EnvSpec, statistics: dict[str, Tensor], config_horizon: int | None
    ) -> "tuple[OpenpiSettings, list[str]]":
        """Fill in every unknown setting, or raise. Returns the settings, and the names of those that were guessed."""
        needed = ["horizon", "relative", *(["state_in_prompt"] if kind == "pi05" else [])]
        unknown = [name for name in needed if name not in self.known()]
        # openpi never reads config.json, so on LIBERO it settles the horizon only if it gives the usual one.
        if config_horizon and (spec.simulator != "libero" or config_horizon == _LIBERO_HORIZONS[kind]):
            unknown = [name for name in unknown if name != "horizon"]
        if not statistics:  # a base model learns whatever it is given: openpi's defaults
            usual, unknown = OpenpiSettings(None, _DEFAULT_HORIZON, [], kind == "pi05"), []
        elif spec.simulator == "libero" or not unknown:
            # LIBERO's actions lie in [-1, 1]. A mean beyond that shows that the state (rotation near π) was subtracted.
            subtracted = bool(statistics[f"{ACTION}.mean"].abs().max() > 1)
            usual = OpenpiSettings(None, _LIBERO_HORIZONS[kind], list(range(6)) if subtracted else [], False)
        else:
            raise InputError(
                f"{source} is in openpi's layout, which does not say how it was trained, and there is no usual "
                f"answer for {spec.choice}. Give {', '.join(f'policy.openpi_{name}=' for name in unknown)} "
                "from its TrainConfig; see docs/pi0.md."
            )
        complete, size = self.over(OpenpiSettings(horizon=config_horizon)).over(usual), spec.action.size
        inside = set(complete.relative or ()) <= set(range(size))
        require(inside, "policy.openpi_relative", complete.relative, f"a list of coordinates from 0 to {size - 1}")
        return complete, unknown

    def caveats(self, assumed: list[str]) -> tuple[str, ...]:
        values = asdict(self)
        settings = " ".join(f"policy.openpi_{name}={str(values[name]).lower().replace(' ', '')}" for name in assumed)
        return (f"{ASSUMED} {settings}. Give these settings to confirm or correct them.",) if assumed else ()


RLINF_TRAINING = {
    "pi0": OpenpiSettings(horizon=_LIBERO_HORIZONS["pi0"], relative=list(range(6))),
    "pi05": OpenpiSettings(horizon=_LIBERO_HORIZONS["pi05"], relative=[], state_in_prompt=False),
}
"""The settings with which RLinf's configs train its LIBERO checkpoints."""


@dataclass(frozen=True)
class NormStats:
    """openpi's norm_stats.json, which converts to and from LeRobot's statistics."""

    relative_path: str  # within the checkpoint
    values: dict[str, Any]  # by openpi's feature and statistic

    @classmethod
    def find(cls, folder: Path, relative_path: str | None) -> "NormStats | None":
        """Read the file at `relative_path`, or else the only one under `folder`. Identical copies count as one."""
        if relative_path == NONE:
            return None
        paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob(NORM_STATS))
        listed = f"Give policy.openpi_statistics= one of: {', '.join(paths or [NONE])}."
        if relative_path is not None:
            paths = [each for each in paths if folder / relative_path in (folder / each, (folder / each).parent)]
            if not paths:
                raise InputError(f"{folder} has no statistics at {relative_path}. {listed}")
        found = [cls(each, read_json(folder / each, "norm_stats")["norm_stats"]) for each in paths]
        if any(each.values != found[0].values for each in found):
            raise InputError(f"{folder} has the statistics of several robots. {listed} For `vla-rl sft`, give {NONE}.")
        return min(found, key=lambda each: len(each.relative_path), default=None)

    @classmethod
    def from_tensors(cls, relative_path: str, tensors: dict[str, Tensor]) -> "NormStats":
        return cls(relative_path, {}).updated(tensors)

    def updated(self, tensors: dict[str, Tensor]) -> "NormStats":
        """Replace the statistics of each feature for which LeRobot's `tensors` hold a full set."""
        values = {
            feature: {name: (tensors[f"{key}.{name}"].double() - extra).tolist() for name, extra in _EPSILONS.items()}
            for feature, key in _FEATURES.items()
            if all(f"{key}.{name}" in tensors for name in _EPSILONS)
        }
        return NormStats(self.relative_path, self.values | values)

    def tensors(self, folder: Path, sizes: dict[str, int], quantiles: bool) -> dict[str, Tensor]:
        """Convert to LeRobot's statistics, cut to `sizes`: older files pad them to 32 coordinates with zeros."""
        path = folder / self.relative_path
        tensors: dict[str, Tensor] = {}
        for feature, key in _FEATURES.items():
            names = list(_EPSILONS)[: 4 if quantiles else 2]
            stored = {name: self._numbers(path, feature, name) for name in names}
            used = ((stored["mean"] != 0) | (stored["std"] != 0)).nonzero()
            size = len(stored["mean"])
            if size != sizes[key]:
                size = int(used.max()) + 1 if len(used) else 0
            if size != sizes[key]:
                raise InputError(
                    f"{path} describes {size} coordinates of `{feature}`, and the conventions give {sizes[key]}. "
                    "Choose a policy.path= that was trained for this simulator, or correct policy.conventions=."
                )
            tensors |= {f"{key}.{name}": (stored[name][:size] + _EPSILONS[name]).float() for name in names}
        return tensors

    def write(self, folder: Path) -> None:
        """Write the file under assets/, where openpi looks, and at its old path, where RLinf does."""
        for relative_path in {self.relative_path, f"assets/{self.relative_path.removeprefix('assets/')}"}:
            write_text(folder / relative_path, json.dumps({"norm_stats": self.values}, indent=2) + "\n")

    def _numbers(self, path: Path, feature: str, name: str) -> Tensor:
        try:
            numbers = torch.tensor(self.values[feature][name], dtype=torch.float64)
            if numbers.shape == (len(self.values[feature]["mean"]),):
                return numbers
        except (KeyError, TypeError, ValueError, RuntimeError):
            pass
        raise damaged(path, f"it lacks {feature}.{name} as a list of numbers, one for each coordinate")


@dataclass(frozen=True)
class OpenpiCheckpoint(LeRobotCheckpoint):
    """An openpi checkpoint. Its `config` and pipelines are what LeRobot would have stored for the same model."""

    fixed_cameras: ClassVar[bool] = True
    one_width: ClassVar[bool] = True

    training: OpenpiSettings
    assumed: list[str]  # the fields of `training` that are guesses
    norm_stats: NormStats | None
    caveats: tuple[str, ...]

    def write_config(self, folder: Path) -> None:
        """Write the files that openpi's converter puts beside the weights, and the `OpenpiSettings`."""
        variants = {key: self.config[key] for key in ("paligemma_variant", "action_expert_variant")}
        config = {"action_dim": self.config["max_action_dim"], "action_horizon": self.horizon, **variants}
        write_text(folder / CONFIG, json.dumps({**config, "precision": self.config["dtype"]}, indent=2) + "\n")
        norm_stats = self.norm_stats or NormStats.from_tensors(_NEW_STATISTICS, self.preprocessor.tensors[NORMALIZE])
        norm_stats.write(folder)
        replace(self.training, statistics=norm_stats.relative_path).write(folder, self.assumed)

    def export_caveats(self, manifest: LeRobotManifest) -> list[str]:
        """List the settings that openpi takes from its caller, and cannot read from the files."""
        return [
            "openpi's create_trained_policy rounds the weights to bfloat16, which can erase a small update. To keep "
            'it, change "bfloat16" to "float32" in its call of to_bfloat16_for_selected_params, and in the model\'s '
            "dtype.",
            f"Give openpi action_dim={self.config['max_action_dim']}, action_horizon={self.horizon} and num_steps="
            f"{manifest.denoising_steps}, and execute {manifest.chunk} actions of each answer.",
        ]


def is_openpi(folder: Path) -> bool:
    """Whether `folder`, which is known to hold a π0 or a π0.5, has openpi's layout and not LeRobot's."""
    return not (folder / CONFIG).exists() or "type" not in read_json(folder / CONFIG)


def read_openpi(
    family: Family, source: str, folder: Path, settings: OpenpiSettings, given: Conventions | None, spec: EnvSpec
) -> OpenpiCheckpoint:
    """Read `folder`. Each setting comes from `settings`, else as vla-rl saved it, else config.json, else a guess."""
    model = _read_model(folder)
    saved, assumed = OpenpiSettings.read(folder)
    training = settings.over(saved)
    norm_stats = NormStats.find(folder, training.statistics)
    published = known.conventions if (known := family.find_published(source)) else None
    manifest = LeRobotManifest.read(folder) or _manifest(source, given or published, spec, base=norm_stats is None)
    conventions = given or as_trained(manifest.conventions, source)
    conventions.conversion(spec)

    sizes = {STATE: conventions.state_size(spec), ACTION: conventions.action.size}
    statistics = norm_stats.tensors(folder, sizes, quantiles=family.kind == "pi05") if norm_stats else {}
    training, unknown = training.complete(family.kind, source, spec, statistics, model.get("action_horizon"))
    confirmed = settings.known().keys() | training.agrees_with(
        RLINF_TRAINING[family.kind] if known else OpenpiSettings()
    )
    assumed = [name for name in (*assumed, *unknown) if name not in confirmed]
    config = _lerobot_config(family.kind, model, training, sizes)
    path = folder / (norm_stats.relative_path if norm_stats else NORM_STATS)
    pipelines = describe_pipelines(path, config, training, statistics, (folder / "tokenizer").is_dir())
    manifest = replace(manifest, chunk=min(manifest.chunk, config["chunk_size"]))
    caveats = training.caveats(assumed)
    if norm_stats is None:
        caveats += (_MEASURED,)
    if any(str(value).endswith("_lora") for value in model.values()):
        caveats += (_LORA,)
    return OpenpiCheckpoint(
        family, source, folder, config, *pipelines, manifest, training, assumed, norm_stats, caveats
    )


def clean_instruction(instruction: str) -> str:
    """Clean an instruction as openpi's tokenizer does. LeRobot has no processor step for this."""
    return instruction.strip().replace("_", " ").replace("\n", " ")


def resize_with_pad(frames: Tensor) -> Tensor:
    """Resize uint8 `[B, H, W, 3]` to `[B, 224, 224, 3]`, centred on black, with Pillow's filter as openpi does."""
    ratio = max(frames.shape[1:3]) / IMAGE_SIZE
    height, width = (max(int(side / ratio), 1) for side in frames.shape[1:3])
    top, left = (IMAGE_SIZE - height) // 2, (IMAGE_SIZE - width) // 2
    borders = 0, 0, left, IMAGE_SIZE - width - left, top, IMAGE_SIZE - height - top
    return functional.pad(resize_like_pillow(frames, height, width), borders)


def describe_pipelines(
    path: Path, config: dict[str, Any], training: OpenpiSettings, statistics: dict[str, Tensor], own_tokenizer: bool
) -> tuple[StoredPipeline, StoredPipeline]:
    """Express openpi's transforms as LeRobot's pre- and postprocessor. Errors about them will name `path`."""
    actions = range(config["output_features"][ACTION]["shape"][0])
    names = ["relative" if index in (training.relative or ()) else "absolute" for index in actions]
    relative = {"enabled": bool(training.relative)}
    normalise = {
        "features": config["input_features"] | config["output_features"],
        "norm_map": config["normalization_mapping"],
    }
    before = {
        RENAME: {"rename_map": _RENAMES},
        RELATIVE: {**relative, "action_names": names, "exclude_joints": ["absolute"]},
        NORMALIZE: normalise,
        STATE_PROMPT if training.state_in_prompt else PLAIN_PROMPT: {},
        TOKENIZE: {
            "tokenizer_name": "tokenizer" if own_tokenizer else TOKENIZER,
            "max_length": config["tokenizer_max_length"],
        },
    }
    after = {UNNORMALIZE: normalise, ABSOLUTE: relative}
    return (
        StoredPipeline.from_steps(path, before, NORMALIZE, statistics),
        StoredPipeline.from_steps(path, after, UNNORMALIZE, statistics),
    )


def _read_model(folder: Path) -> dict[str, Any]:
    """Read the model's sizes from config.json, if any. openpi's trainer writes only a pickle, which is not read."""
    model: dict[str, Any] = _MODEL | (read_json(folder / CONFIG) if (folder / CONFIG).exists() else {})
    for key in ("action_dim", "action_horizon"):
        if key in model and (type(model[key]) is not int or model[key] < 1):
            raise damaged(folder / CONFIG, f"{key} is {model[key]!r}, not a positive whole number")
    return model


def _manifest(source: str, given: Conventions | None, spec: EnvSpec, base: bool) -> LeRobotManifest:
    libero = spec.simulator == "libero"
    if not (given or libero or base):
        raise no_conventions_error(source, spec)
    conventions = given or (LIBERO if libero else env_conventions(spec))
    return LeRobotManifest(conventions, _CHUNK, _DENOISING_STEPS, "auto", () if given or base else (ASSUMED_LIBERO,))


def _lerobot_config(
    kind: str, model: dict[str, Any], training: OpenpiSettings, sizes: dict[str, int]
) -> dict[str, Any]:
    mode = "QUANTILES" if kind == "pi05" else "MEAN_STD"
    cameras = {key: {"type": "VISUAL", "shape": [3, IMAGE_SIZE, IMAGE_SIZE]} for key in CAMERAS}
    return {
        "type": kind,
        "input_features": cameras | {STATE: {"type": "STATE", "shape": [sizes[STATE]]}},
        "output_features": {ACTION: {"type": "ACTION", "shape": [sizes[ACTION]]}},
        "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode},
        **{key: str(model[key]).removesuffix("_lora") for key in ("paligemma_variant", "action_expert_variant")},
        "dtype": "bfloat16",  # openpi serves every checkpoint so, with its rotary frequencies rounded
        "chunk_size": training.horizon,
        "n_action_steps": training.horizon,
        "num_inference_steps": _DENOISING_STEPS,
        "max_state_dim": model["action_dim"],
        "max_action_dim": model["action_dim"],
        "tokenizer_max_length": 200 if kind == "pi05" else 48,
    }
