"""An openpi folder: model.safetensors, perhaps a config.json, and a norm_stats.json somewhere beneath."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.policy import LIBERO, as_trained
from vla_rl.storage import damaged, read_json, write_text
from vla_rl_policies.lerobot.checkpoint import CONFIG, Checkpoint, Manifest
from vla_rl_policies.lerobot.family import Family
from vla_rl_policies.lerobot.pipeline import ACTION, NORMALIZE, STATE
from vla_rl_policies.lerobot.settle import ASSUMED_LIBERO, no_conventions, own_conventions
from vla_rl_policies.pi0.openpi.inputs import IMAGE_SIZE
from vla_rl_policies.pi0.openpi.norm_stats import NORM_STATS, NormStats
from vla_rl_policies.pi0.openpi.pipelines import CAMERAS, describe_pipelines
from vla_rl_policies.pi0.openpi.training import RLINF_TRAINING, Training

_MODEL = {"action_dim": 32, "paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
_CHUNK, _DENOISING_STEPS = 5, 10  # as in openpi's LIBERO evaluation
_NEW_STATISTICS = f"assets/vla_rl/{NORM_STATS}"
_MEASURED = f"The checkpoint's {NORM_STATS} is absent or not in use, so the statistics are the demonstrations'."
_LORA = "The model was trained with openpi's LoRA. Some versions of its converter drop the adapters without a word."


@dataclass(frozen=True)
class OpenpiCheckpoint(Checkpoint):
    """`config` and the pipelines are what LeRobot would have stored for the same model."""

    fixed_cameras: ClassVar[bool] = True
    one_width: ClassVar[bool] = True

    training: Training
    assumed: list[str]  # names in `training`
    norm_stats: NormStats | None
    caveats: tuple[str, ...]

    def write_config(self, folder: Path) -> None:
        """The files that openpi's converter writes beside the weights, and what they leave unsaid."""
        variants = {key: self.config[key] for key in ("paligemma_variant", "action_expert_variant")}
        config = {"action_dim": self.config["max_action_dim"], "action_horizon": self.horizon, **variants}
        write_text(folder / CONFIG, json.dumps({**config, "precision": self.config["dtype"]}, indent=2) + "\n")
        norm_stats = self.norm_stats or NormStats.from_tensors(_NEW_STATISTICS, self.preprocessor.tensors[NORMALIZE])
        norm_stats.write(folder)
        replace(self.training, statistics=norm_stats.place).write(folder, self.assumed)

    def export_caveats(self, manifest: Manifest) -> list[str]:
        """What openpi takes from its caller, and not from the files."""
        return [
            "openpi's create_trained_policy rounds the weights to bfloat16, which can erase a small update. To keep "
            'it, change "bfloat16" to "float32" in its call of to_bfloat16_for_selected_params, and in the model\'s '
            "dtype.",
            f"Give openpi action_dim={self.config['max_action_dim']}, action_horizon={self.horizon} and num_steps="
            f"{manifest.denoising_steps}, and execute {manifest.chunk} actions of each answer.",
        ]


def is_openpi(folder: Path) -> bool:
    """Of a folder that is known to hold a π0 or a π0.5."""
    return not (folder / CONFIG).exists() or "type" not in read_json(folder / CONFIG)


def read_openpi(
    family: Family, source: str, folder: Path, settings: Training, given: Conventions | None, spec: EnvSpec
) -> OpenpiCheckpoint:
    """Each fact from the `settings`, else from what we saved, else from config.json, else from an assumption."""
    model = _read_model(folder)
    saved, assumed = Training.read(folder)
    training = settings.over(saved)
    norm_stats = NormStats.find(folder, training.statistics)
    published = known.conventions if (known := family.known(source)) else None
    manifest = Manifest.read(folder) or _manifest(source, given or published, spec, base=norm_stats is None)
    conventions = given or as_trained(manifest.conventions, source)
    conventions.conversion(spec)

    sizes = {STATE: conventions.state_size(spec), ACTION: conventions.action.size}
    statistics = norm_stats.tensors(folder, sizes, quantiles=family.kind == "pi05") if norm_stats else {}
    training, unknown = training.complete(family.kind, source, spec, statistics, model.get("action_horizon"))
    confirmed = settings.known().keys() | training.agrees_with(RLINF_TRAINING[family.kind] if known else Training())
    assumed = [name for name in (*assumed, *unknown) if name not in confirmed]
    config = _lerobot_config(family.kind, model, training, sizes)
    path = folder / (norm_stats.place if norm_stats else NORM_STATS)
    pipelines = describe_pipelines(path, config, training, statistics, (folder / "tokenizer").is_dir())
    manifest = replace(manifest, chunk=min(manifest.chunk, config["chunk_size"]))
    caveats = training.caveats(assumed) + (_MEASURED,) * (norm_stats is None)
    caveats += (_LORA,) * any(str(value).endswith("_lora") for value in model.values())
    return OpenpiCheckpoint(
        family, source, folder, config, *pipelines, manifest, training, assumed, norm_stats, caveats
    )


def _read_model(folder: Path) -> dict[str, Any]:
    """The converter writes a config.json; the PyTorch trainer writes only a pickle, which stays unread."""
    model: dict[str, Any] = _MODEL | (read_json(folder / CONFIG) if (folder / CONFIG).exists() else {})
    for key in ("action_dim", "action_horizon"):
        if key in model and (type(model[key]) is not int or model[key] < 1):
            raise damaged(folder / CONFIG, f"{key} is {model[key]!r}, not a positive whole number")
    return model


def _manifest(source: str, given: Conventions | None, spec: EnvSpec, base: bool) -> Manifest:
    libero = spec.simulator == "libero"
    if not (given or libero or base):
        raise no_conventions(source, spec)
    conventions = given or (LIBERO if libero else own_conventions(spec))
    return Manifest(conventions, _CHUNK, _DENOISING_STEPS, "auto", () if given or base else (ASSUMED_LIBERO,))


def _lerobot_config(kind: str, model: dict[str, Any], training: Training, sizes: dict[str, int]) -> dict[str, Any]:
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
