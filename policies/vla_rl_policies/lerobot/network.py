"""Building LeRobot's networks from a config, with seeded starting weights and gradient checkpointing."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import draccus
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vla_rl.contracts import Conventions, InputError, derive_seed
from vla_rl.policy import require_room
from vla_rl_policies.lerobot.checkpoint import ACTION, CONFIG, POSTPROCESSOR, PREPROCESSOR, STATE, LeRobotCheckpoint
from vla_rl_policies.lerobot.statistics import Statistics


def build_network(checkpoint: LeRobotCheckpoint, config_class: type, build: Callable[[Any], Any]) -> Any:
    """Decode the checkpoint's config as a `config_class`, and return the network that `build` makes from it."""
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
    """Give `config` the features of `conventions`, and write its pipelines. A base model has no `statistics`."""
    camera = PolicyFeature(FeatureType.VISUAL, (3, *image))
    config.input_features = {each.key: camera for each in conventions.cameras.values()}
    config.input_features[STATE] = PolicyFeature(FeatureType.STATE, (state_size,))
    config.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (conventions.action.size,))}
    config.validate_features()
    pipelines = make_pre_post_processors(config, dataset_stats=statistics)
    for pipeline, name in zip(pipelines, (PREPROCESSOR, POSTPROCESSOR), strict=True):
        pipeline.save_pretrained(folder, config_filename=name)


def fill_seeded(model: nn.Module, device: torch.device) -> None:
    """Initialise the parameters that are still on the meta device, alike in every process. Each keeps its dtype."""
    require_room(model, device)
    empty = {name: weight for name, weight in model.named_parameters() if weight.is_meta}
    drawn = {name: _seeded_weight(name, weight.shape).to(device, weight.dtype) for name, weight in empty.items()}
    model.load_state_dict(drawn, strict=False, assign=True)


def _seeded_weight(name: str, shape: torch.Size) -> Tensor:
    """Norms start as the identity, and matrices with the variance of PyTorch's default."""
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith("weight")))
    generator = torch.Generator().manual_seed(derive_seed("weights", name))
    return torch.empty(shape).normal_(std=(3 * shape[1:].numel()) ** -0.5, generator=generator)


def checkpointed(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Call `function` with gradient checkpointing. LeRobot's and transformers' own is off in eval mode."""
    if not torch.is_grad_enabled():
        return function(*inputs, **options)
    return checkpoint(function, *inputs, use_reentrant=False, **options)


def enable_checkpointing(layers: Iterable[nn.Module]) -> None:
    """Make every later call of these layers use gradient checkpointing."""
    for layer in layers:
        layer.forward = partial(checkpointed, layer.forward)
