"""Composing Hydra's config groups, and a recipe over them."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from vla_rl.config.recipes import FOLDER, options
from vla_rl.config.text import Written
from vla_rl.config.values import unpack
from vla_rl.contracts.errors import unknown

_PARTS = ("action", "safety", "gripper", "reset", "scene")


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


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers over earlier ones, key by key within each section."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, section in layer.items():
            if section is None or section == Written(""):  # a heading with nothing under it
                section = {} if name not in ("seed", "device") else section
            below = merged.get(name)
            both = isinstance(below, dict) and isinstance(section, dict)
            merged[name] = _joined(merged[name], section, name) if both else section
    return merged


def _joined(below: Mapping[str, Any], above: Mapping[str, Any], section: str) -> dict[str, Any]:
    """A table replaces the one below, but a robot's parts merge: setting one limit must not drop the others."""
    joined = {
        key: value
        for key, value in below.items()
        if (table := str(key).partition(".")[0]) == key or table not in above or table in _PARTS
    }
    for key, value in above.items():
        if key in _PARTS:
            value = unpack(value, f"{section}.{key}")
            if isinstance(value, dict):
                for entry in value:  # `safety.dry_run` below must not outlive `safety: {dry_run: ...}` above
                    joined.pop(f"{key}.{entry}", None)
            if isinstance(below.get(key), dict) and (isinstance(value, dict | None) or value == Written("")):
                value = below[key] | (value if isinstance(value, dict) else {})
        joined[key] = value
    return joined
