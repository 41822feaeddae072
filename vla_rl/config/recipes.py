"""Find and read recipes, and the settings that a run stored."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vla_rl.config.arguments import GROUPS, TARGET
from vla_rl.config.text import RawValue, YamlScalar, read_yaml
from vla_rl.contracts import InputError, unknown
from vla_rl.storage import FORMAT_VERSION, user_path

_IN_WHEEL = Path(__file__).with_name("files")
FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"

_VERSION = "format_version"


@dataclass(frozen=True)
class Recipe:
    choices: dict[str, str] = field(default_factory=dict)  # `defaults: [sim: libero]`
    values: dict[str, Any] = field(default_factory=dict)  # by section
    own_values: dict[str, Any] = field(default_factory=dict)  # written by the user: not shipped, nor from a config.yaml
    files: tuple[Path, ...] = ()  # absolute: its own file, then those that it builds on


def options(group: str) -> list[str]:
    """Return the choices of a config group, or the shipped recipes for "recipe"."""
    return sorted(path.stem for path in (FOLDER / group).glob("[!_]*.yaml"))


def find_recipe(name: str) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
        return user_path(name)
    if name not in options("recipe"):
        raise InputError(f"{unknown('recipe', name, options('recipe'))} Or name a .yaml file.")
    return FOLDER / "recipe" / f"{name}.yaml"


def load_recipe(name: str | None) -> Recipe:
    """Read `recipe=NAME`, merged over the recipe that it builds on with `defaults: [recipe: OTHER]`."""
    return Recipe() if name is None else _load(find_recipe(name), ())


def read_stored(path: Path) -> dict[str, Any]:
    """Return the values of a run's config.yaml, by section."""
    values = read_yaml(path, stored=True)
    _check_version(path, values.pop(_VERSION, FORMAT_VERSION))
    return values


def _load(path: Path, above: tuple[Path, ...]) -> Recipe:
    """Read one recipe. `above` holds the files that build on it, to detect a circle."""
    if path.resolve() in above:
        raise InputError(f"{path} builds on itself. Take `recipe:` out of the defaults of {above[-1]}.")
    values = read_yaml(path)
    is_own = _VERSION not in values and FOLDER not in path.parents
    _check_version(path, values.pop(_VERSION, FORMAT_VERSION))
    choices = _choices(path, values.pop("defaults", None))
    for group in GROUPS:
        if isinstance(section := values.get(group), RawValue) and section.content in options(group):
            raise InputError(f"{path} has `{group}: {section.text}`. Write `defaults: [{group}: {section.text}]`.")
        if isinstance(section, dict) and isinstance(section.get(TARGET), RawValue):
            section[TARGET] = section[TARGET].content
    base = choices.pop("recipe", None)
    recipe = Recipe(choices, values, values if is_own else {}, (path.resolve(),))
    if base is None:
        return recipe
    return _build_on(_load(path.parent / find_recipe(base), (*above, *recipe.files)), recipe)


def _build_on(base: Recipe, top: Recipe) -> Recipe:
    from vla_rl.config.layers import check_limits, overlay  # they import pydantic, which is slow

    for group, choice in top.choices.items():
        section = base.values.get(group)
        # What was tuned for one algorithm or policy does not suit another. The robots share their keys.
        differs = group != "robot" and base.choices.get(group, choice) != choice
        if differs or (isinstance(section, dict) and TARGET in section):
            raise InputError(
                f"{top.files[0]} chooses {group}={choice}, but builds on {base.files[0]}, which has its own {group}. "
                "Choose it in one of them, or on the command line."
            )
    values = overlay(base.values, top.values)
    check_limits(None, base.values.get("robot"), values.get("robot"))
    own = overlay(base.own_values, top.own_values)
    return Recipe(base.choices | top.choices, values, own, top.files + base.files)


def _choices(path: Path, entries: Any) -> dict[str, str]:
    """Return the choices by group that the `entries` of a recipe's `defaults` make."""
    choices: dict[str, str] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry is None or entry in (YamlScalar(""), YamlScalar("_self_"), YamlScalar("'_self_'")):
            continue
        if not isinstance(entry, dict):
            shown = entry.content if isinstance(entry, RawValue) else "a list"
            raise InputError(f"{path} lists '{shown}' under defaults. Each entry is a choice, such as `sim: libero`.")
        for key, choice in entry.items():
            group = str(key).removeprefix("override ").lstrip("/")
            if group not in (*GROUPS, "recipe"):
                raise unknown(f"group in {path}", group, (*GROUPS, "recipe"))
            if group in choices:
                raise InputError(f"{path} chooses a {group} twice under defaults. Keep one.")
            choices[group] = choice.content if isinstance(choice, RawValue) else "null" if choice is None else "[...]"
    return choices


def _check_version(path: Path, version: Any) -> None:
    version = version.content if isinstance(version, RawValue) else version
    if str(version) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format version {version}, which is newer than this vla-rl. Upgrade it.")
