"""Composing Hydra's config groups."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from vla_rl.config.recipes import FOLDER, options
from vla_rl.contracts.errors import unknown


def compose_groups(choices: Mapping[str, str]) -> dict[str, Any]:
    """The values that these choices, such as {"sim": "libero"}, set."""
    return deepcopy(_compose(tuple(sorted(choices.items()))))


@cache
def _compose(choices: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    for group, choice in choices:
        if choice not in options(group):
            raise unknown(group, choice, options(group))
    # The caller may be a Hydra application itself; leaving `initialize_config_dir` restores only what it found.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(FOLDER), version_base="1.3"):
            composed = compose("defaults", [f"{group}={choice}" for group, choice in choices])
    finally:
        GlobalHydra.instance().hydra = outer
    return {str(key): value for key, value in dict(OmegaConf.to_container(composed, resolve=True)).items()}  # type: ignore[arg-type]
