"""openpi's transforms, said in LeRobot's processor steps."""

from pathlib import Path
from typing import Any

from torch import Tensor

from vla_rl_policies.lerobot import pipeline
from vla_rl_policies.lerobot.pipeline import ACTION, STATE_PROMPT, StoredPipeline
from vla_rl_policies.pi0.families import PLAIN_PROMPT, TOKENIZER
from vla_rl_policies.pi0.openpi.training import Training

CAMERAS = tuple(f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist"))

_RENAMES = {
    **{camera.rpartition(".")[2]: camera for camera in CAMERAS},
    **{f"observation.images.{name}": CAMERAS[0] for name in ("image", "scene")},
    **{f"observation.images.{name}": CAMERAS[1] for name in ("image2", "wrist")},
}


def describe_pipelines(
    path: Path, config: dict[str, Any], training: Training, statistics: dict[str, Tensor], own_tokenizer: bool
) -> tuple[StoredPipeline, StoredPipeline]:
    """The pre- and postprocessor for LeRobot's `config`. Errors about them will name `path`."""
    actions = range(config["output_features"][ACTION]["shape"][0])
    names = ["relative" if index in (training.relative or ()) else "absolute" for index in actions]
    relative = {"enabled": bool(training.relative)}
    normalise = {
        "features": config["input_features"] | config["output_features"],
        "norm_map": config["normalization_mapping"],
    }
    before = {
        pipeline.RENAME: {"rename_map": _RENAMES},
        pipeline.RELATIVE: {**relative, "action_names": names, "exclude_joints": ["absolute"]},
        pipeline.NORMALIZE: normalise,
        STATE_PROMPT if training.state_in_prompt else PLAIN_PROMPT: {},
        pipeline.TOKENIZE: {
            "tokenizer_name": "tokenizer" if own_tokenizer else TOKENIZER,
            "max_length": config["tokenizer_max_length"],
        },
    }
    after = {pipeline.UNNORMALIZE: normalise, pipeline.ABSOLUTE: relative}
    return (
        StoredPipeline.of(path, before, pipeline.NORMALIZE, statistics),
        StoredPipeline.of(path, after, pipeline.UNNORMALIZE, statistics),
    )
