"""Refuse a mistyped key or an absurd size at once, and list keys in help, without importing PyTorch.

`configs/keys.json` lists the keys of every shipped command and class, and `make format` writes it from the dataclasses.
What passes here is checked again when the settings are built.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from vla_rl.config.arguments import GROUPS, TARGET, split_arguments
from vla_rl.config.recipes import FOLDER, load_recipe
from vla_rl.config.text import RawValue
from vla_rl.contracts import InputError, require, unknown

INDEX = FOLDER / "keys.json"


def check_keys(command: str, arguments: Sequence[str]) -> None:
    """Refuse a key that no shipped class has, unless its section may be of a user's class."""
    index = json.loads(INDEX.read_text(encoding="utf-8"))
    if (sections := index["commands"].get(command)) is None:
        return
    choices, typed = split_arguments(arguments, list(sections))
    recipe = load_recipe(choices.pop("recipe", None))
    choices = recipe.choices | choices
    layers = [
        {name: each for name, each in layer.items() if isinstance(each, dict)} for layer in (typed, recipe.values)
    ]
    resumes = any("resume" in layer.get("run", ()) for layer in layers)
    for name in sections:
        keys = [key for layer in layers for key in _flat(layer.get(name, {}))]
        if name in GROUPS:
            if name in choices and choices[name] not in index["groups"][name]:
                raise unknown(name, choices[name], sorted(index["groups"][name]))
            if resumes or TARGET in keys:
                continue
            allowed = " ".join(index["groups"][name].values()).split()
            offered = _of_group(index, name, choices, "path" in layers[0].get("policy", ()))
        else:  # a recipe may hold the keys that another command has in this section
            allowed = " ".join(each.get(name, "") for each in index["commands"].values()).split()
            offered = sections[name].split()
        _check_sizes(name, layers[1].get(name, {}) | layers[0].get(name, {}), index["largest"])
        for key in keys:
            if offered and not _is_among(key, allowed):
                raise _unknown_key(name, key, offered)


def chosen_keys(command: str, arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the keys that each choice among the arguments brings, by that choice, such as `sim=libero`."""
    index = json.loads(INDEX.read_text(encoding="utf-8"))
    pairs = (argument.partition("=")[::2] for argument in arguments)
    return {
        f"{group}={choice}": [f"{group}.{key}" for key in index["groups"][group][choice].split()]
        for group, choice in pairs
        if group in index["commands"].get(command, ()) and choice in index["groups"].get(group, ())
    }


def _unknown_key(section: str, key: str, offered: Sequence[str]) -> InputError:
    """Return the error for `key`. It lists the entries of the key's table if that exists, or else the section's."""
    table = key.partition(".")[0]
    if nested := [each for each in offered if each.startswith(f"{table}.")]:
        return unknown("key", f"{section}.{key}", [f"{section}.{each}" for each in nested])
    names = dict.fromkeys(each.partition(".")[0] for each in offered)
    return unknown("key", f"{section}.{table}", [f"{section}.{each}" for each in names])


def _check_sizes(name: str, section: Mapping[str, Any], largest: Mapping[str, int]) -> None:
    for key, value in section.items():
        if isinstance(value, RawValue) and (most := largest.get(f"{name}.{key}")):
            with suppress(ValueError):  # building the settings explains any other text
                require(not float(value.content) > most, f"{name}.{key}", value.content[:30], f"at most {most:,}")


def _of_group(index: Mapping[str, Any], group: str, choices: Mapping[str, str], has_path: bool) -> list[str]:
    """Return the chosen class's keys, or those of every class if a policy or a robot may change the default."""
    classes = index["groups"][group]
    if group in choices:
        return list(classes[choices[group]].split())
    if group != "robot" and not has_path and not choices.keys() & {"policy", "robot"}:
        return list(next(iter(classes.values())).split())  # the default is listed first
    return list(dict.fromkeys(" ".join(classes.values()).split()))


def _flat(section: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in section.items():
        yield from (f"{key}.{entry}" for entry in value) if value and isinstance(value, dict) else [str(key)]


def _is_among(key: str, known: Sequence[str]) -> bool:
    """Return whether `key` is known, is a table of known keys (`safety`), or is an entry of one (`kwargs.size`)."""
    return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in known)
