"""A setting is used or refused, never ignored.

A settings class may define `unused_keys()`, which gives the reason for each key that its values leave unused.
A reason names the keys that decide it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vla_rl.config.arguments import by_key
from vla_rl.config.recipes import load_recipe
from vla_rl.contracts import InputError, SimConfig


def refuse_unused(settings: Any, arguments: Sequence[str]) -> None:
    """Refuse a key without effect that the user typed, or changed in a recipe of their own."""
    given = by_key(arguments)
    sections = {
        name: section.by_suite()[0] if isinstance(section, SimConfig) else section
        for name, section in vars(settings).items()
    }
    own = {f"{name}.{key}": why for name, section in sections.items() for key, why in _unused(section).items()}
    _refuse([key for key, text in given.items() if text != "null"], own | _unused_by_command(settings))
    # A recipe may tune what an argument switches off, or what only another command uses.
    still = {unused: why for unused, why in own.items() if not any(key in why for key in given if key != "recipe")}
    _refuse(list(_changed_by_recipe(sections, given.get("recipe"))), still)


def _unused(settings: Any) -> dict[str, str]:
    return dict(settings.unused_keys()) if hasattr(settings, "unused_keys") else {}


def _unused_by_command(settings: Any) -> dict[str, str]:
    reasons = _unused(settings)
    if why := getattr(getattr(settings, "policy", None), "why_no_sampler", None):
        reasons["sampler"] = why
    elif hasattr(settings, "sampler") and not hasattr(settings, "algo"):
        reasons |= {f"sampler.{key}": "only `train` explores" for key in settings.sampler.exploring_keys}
    return reasons


def _changed_by_recipe(sections: Mapping[str, Any], recipe_name: str | None) -> Iterator[str]:
    """The keys of the user's own recipe that depart from their defaults."""
    recipe = load_recipe(recipe_name)
    for name, values in recipe.own_values.items():
        if name in sections and isinstance(values, dict):
            for key in map(str, values):
                if getattr(sections[name], key, None) != getattr(type(sections[name]), key, None):
                    yield f"{name}.{key}"


def _refuse(keys: Sequence[str], reasons: Mapping[str, str]) -> None:
    for key in keys:
        for unused, why in reasons.items():
            if f"{key}.".startswith(f"{unused}."):
                raise InputError(f"{key} would have no effect, since {why}. Leave it out.")
