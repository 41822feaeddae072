"""Composing Hydra's config groups, and a recipe over them."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from vla_rl.config.values import convert
from vla_rl.contracts import InputError
from vla_rl.contracts.errors import unknown
from vla_rl.storage import FORMAT_VERSION, read_text, user_path

GROUPS = ("algo", "sampler", "sim", "policy", "robot", "logger", "runtime")
TARGET = "_target_"
_PARTS = ("action", "safety", "gripper", "reset", "scene")

_IN_WHEEL = Path(__file__).with_name("files")
_FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (_FOLDER / group).glob("[!_]*.yaml"))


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
        with initialize_config_dir(str(_FOLDER), version_base="1.3"):
            composed = compose("defaults", [f"{group}={choice}" for group, choice in choices])
    finally:
        GlobalHydra.instance().hydra = outer
    return {str(key): value for key, value in dict(OmegaConf.to_container(composed, resolve=True)).items()}  # type: ignore[arg-type]


def find_recipe(name: str) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
        return user_path(name)
    if name not in options("recipe"):
        raise InputError(f"{unknown('recipe', name, options('recipe'))} Or name a .yaml file.")
    return _FOLDER / "recipe" / f"{name}.yaml"


def read_recipe(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The group choices (`defaults: [sim: libero]`) and the values of a YAML file."""
    try:
        values = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, such as `seed: 1`.")
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, which is newer than this vla-rl. Upgrade it.")
    choices = {}
    entries = values.pop("defaults", None) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        if not isinstance(entry, dict) and entry != "_self_":
            raise InputError(f"{path} lists '{entry}' under defaults. Each entry is a choice, such as `sim: libero`.")
        for key, choice in entry.items() if isinstance(entry, dict) else ():
            group = str(key).removeprefix("override ").lstrip("/")
            if group not in GROUPS:
                raise unknown(f"group in {path}", group, GROUPS)
            choices[group] = str(choice)
    return choices, values


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers over earlier ones, by section. A section that names another class replaces the old one."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            if isinstance(below, dict) and isinstance(value, dict | None):
                value = value or {}  # YAML reads an empty section as null
                value = _joined(below, value) if value.get(TARGET) in (None, below.get(TARGET)) else value
            merged[key] = value
    return merged


def _joined(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """A robot's parts merge key by key: a recipe that sets one limit must not drop the others."""
    parts = [name for name in _PARTS if isinstance(below.get(name), dict) and name in above]
    return {**below, **above, **{name: below[name] | convert(above[name], dict, f"robot.{name}") for name in parts}}
