"""LeRobot's config objects: reading a checkpoint's, and writing the small files of a random checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import draccus
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors

from vla_rl.contracts import Conventions, InputError
from vla_rl_policies.lerobot.checkpoint import CONFIG, Checkpoint
from vla_rl_policies.lerobot.pipeline import ACTION, POSTPROCESSOR, PREPROCESSOR, STATE
from vla_rl_policies.lerobot.statistics import Statistics


def build_network(checkpoint: Checkpoint, config_class: type, build: Callable[[Any], Any]) -> Any:
    """What `build` makes of the checkpoint's config, decoded as a `config_class`."""
    values = {key: value for key, value in checkpoint.config.items() if key != "type"}
    try:
        return build(draccus.decode(config_class, {**values, "device": "cpu", "use_amp": False}))
    except (draccus.utils.DraccusException, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InputError(
            f"The installed LeRobot cannot use {checkpoint.folder / CONFIG} ({cause}). "
            "Correct it, or save the checkpoint again with this LeRobot."
        ) from error


def write_processors(
    folder: Path,
    config: Any,
    conventions: Conventions,
    state_size: int,
    image: tuple[int, int],
    statistics: Mapping[str, Statistics] | None = None,
) -> None:
    """Give `config` the features of `conventions` and write its pipelines. Without `statistics`: a base model's."""
    camera = PolicyFeature(FeatureType.VISUAL, (3, *image))
    config.input_features = {each.key: camera for each in conventions.cameras.values()}
    config.input_features[STATE] = PolicyFeature(FeatureType.STATE, (state_size,))
    config.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (conventions.action.size,))}
    config.validate_features()
    pipelines = make_pre_post_processors(config, dataset_stats=statistics)
    for pipeline, name in zip(pipelines, (PREPROCESSOR, POSTPROCESSOR), strict=True):
        pipeline.save_pretrained(folder, config_filename=name)
