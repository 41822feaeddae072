"""Finding and reading a recipe, and the settings that a run stored."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vla_rl.config.arguments import GROUPS, TARGET
from vla_rl.config.text import Typed, Written, read_yaml
from vla_rl.contracts import InputError
from vla_rl.contracts.errors import unknown
from vla_rl.storage import FORMAT_VERSION, user_path

_IN_WHEEL = Path(__file__).with_name("files")
FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"

_VERSION = "format_version"


@dataclass(frozen=True)
class Recipe:
    choices: dict[str, str] = field(default_factory=dict)  # `defaults: [sim: libero]`
    values: dict[str, Any] = field(default_factory=dict)  # by section
    is_own: bool = False  # the user wrote it: it is neither shipped nor a run's config.yaml


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (FOLDER / group).glob("[!_]*.yaml"))


def find_recipe(name: str) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
        return user_path(name)
    if name not in options("recipe"):
        raise InputError(f"{unknown('recipe', name, options('recipe'))} Or name a .yaml file.")
    return FOLDER / "recipe" / f"{name}.yaml"


def load_recipe(name: str | None) -> Recipe:
    """Of `recipe=NAME`."""
    if name is None:
        return Recipe()
    path = find_recipe(name)
    values = read_yaml(path)
    is_own = _VERSION not in values and FOLDER not in path.parents
    _check_version(path, values.pop(_VERSION, FORMAT_VERSION))
    choices = _choices(path, values.pop("defaults", None))
    for group in GROUPS:
        if isinstance(section := values.get(group), Typed) and section.content in options(group):
            raise InputError(f"{path} has `{group}: {section.text}`. Write `defaults: [{group}: {section.text}]`.")
        if isinstance(section, dict) and isinstance(section.get(TARGET), Typed):
            section[TARGET] = section[TARGET].content
    return Recipe(choices, values, is_own)


def read_stored(path: Path) -> dict[str, Any]:
    """The values of a run's config.yaml."""
    values = read_yaml(path, stored=True)
    _check_version(path, values.pop(_VERSION, FORMAT_VERSION))
    return values


def _choices(path: Path, entries: Any) -> dict[str, str]:
    choices: dict[str, str] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry is None or entry in (Written(""), Written("_self_"), Written("'_self_'")):
            continue
        if not isinstance(entry, dict):
            shown = entry.content if isinstance(entry, Typed) else "a list"
            raise InputError(f"{path} lists '{shown}' under defaults. Each entry is a choice, such as `sim: libero`.")
        for key, choice in entry.items():
            group = str(key).removeprefix("override ").lstrip("/")
            if group not in GROUPS:
                raise unknown(f"group in {path}", group, GROUPS)
            if group in choices:
                raise InputError(f"{path} chooses a {group} twice under defaults. Keep one.")
            choices[group] = choice.content if isinstance(choice, Typed) else "null" if choice is None else "[...]"
    return choices


def _check_version(path: Path, version: Any) -> None:
    version = version.content if isinstance(version, Typed) else version
    if str(version) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format version {version}, which is newer than this vla-rl. Upgrade it.")
