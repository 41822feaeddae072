"""Config groups: the values that choices such as `policy=pi0` set, and the classes that `_target_` names."""

import inspect
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import get_class, get_object
from omegaconf import OmegaConf

from vla_rl.config.arguments import TARGET
from vla_rl.config.recipes import FOLDER, options
from vla_rl.contracts import InputError, require, unknown

TUNED = ("algo", "sampler")
"""The groups that a policy's file tunes. Their values carry over to another class of the group."""

_BY_SAMPLER = "algo_by_sampler"  # in a policy's file: the `algo` keys that another sampler needs with that policy


def compose_groups(choices: Mapping[str, str]) -> dict[str, Any]:
    """Return the values, by section, that Hydra composes for these choices, such as {"sim": "libero"}."""
    return deepcopy(_compose(tuple(sorted(choices.items()))))


def compose_policy(choices: Mapping[str, str]) -> dict[str, Any]:
    """Like `compose_groups`, but fit the policy's tuning to the chosen algorithm and sampler.

    A policy's file is tuned for one algorithm and one sampler. Another choice keeps only the values that suit it.
    """
    values = compose_groups(choices)
    values["algo"] |= values.pop(_BY_SAMPLER, {}).get(choices.get("sampler"), {})
    for group in TUNED:
        tuned_for = compose_groups({name: choice for name, choice in choices.items() if name != group})[group]
        if tuned_for[TARGET] != values[group][TARGET]:  # a simulator's own Python may be unable to import them
            values[group] = carry_over(values[group], get_class(tuned_for[TARGET]), get_class(values[group][TARGET]))
    if "algo" in choices:  # the algorithm's own file suits it, so put back what `carry_over` took out of that
        values["algo"] = compose_groups({"algo": choices["algo"]})["algo"] | values["algo"]
    # A policy's file limits the iterations only to make a short trial, and that holds for any algorithm.
    of_policy = compose_groups({"policy": choices["policy"]})["algo"] if "policy" in choices else {}
    if "iterations" in of_policy:
        values["algo"] |= {key: of_policy[key] for key in ("iterations", "episodes") if key in of_policy}
    return values


def carry_over(values: Mapping[str, Any], old: type, new: type) -> dict[str, Any]:
    """Return those of `values`, which were written for the class `old`, that also apply to `new`.

    A key is left out if only `old` has it, or if the optional class method `new.foreign_keys(old)` lists it.
    """
    dropped = field_names(old) - field_names(new)
    if hasattr(new, "foreign_keys"):
        dropped |= set(new.foreign_keys(old))
    return {key: value for key, value in values.items() if str(key).partition(".")[0] not in dropped}


def is_shipped(group: str, target: str) -> bool:
    """Return whether a file of `group` names the class `target`, which is then vla-rl's and not a user's."""
    return target in _shipped_classes(group)


def nearest_choice(group: str, cls: type) -> str | None:
    """Return the choice of `group` whose class is `cls` or its nearest base, or None if there is none."""
    shipped = _shipped_classes(group)
    return next((shipped[name] for name in map(public_name, cls.__mro__) if name in shipped), None)


def import_class(target: Any, base: type, group: str) -> type:
    """Return the class that `GROUP._target_` names. Refuses anything but a dataclass derived from `base`."""
    key = f"{group}.{TARGET}"
    is_name = isinstance(target, str) and "." in target and all(part.isidentifier() for part in target.split("."))
    require(is_name, key, target, "the import path of a class, such as my_module.MyConfig")
    try:
        cls = get_object(target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{key}={target} cannot be imported ({cause}). {_import_advice(target)}") from error
    if not isinstance(cls, type) or not issubclass(cls, base) or not is_dataclass(cls):
        raise InputError(f"{key}={target} must be a dataclass derived from {base.__name__}.")
    for each in filter(is_dataclass, cls.__mro__):
        _require_fields(each, key)
    return cls


def _require_fields(cls: Any, key: str) -> None:
    """Refuse a default that a dataclass would silently ignore."""
    annotations, inherited = inspect.get_annotations(cls), {each.name for each in fields(cls)}
    if "__dataclass_fields__" not in vars(cls):
        names = [name for name, hint in annotations.items() if "ClassVar" not in str(hint) and name in vars(cls)]
        if names:
            raise InputError(f"{key}: {cls.__name__}.{names[0]} is no setting. Put @dataclass above that class.")
    for name, value in vars(cls).items():
        if name in inherited and name not in annotations and not hasattr(value, "__get__"):
            raise InputError(
                f"{key}: {cls.__name__}.{name} would be ignored. Give it a type, as in `{name}: "
                f"{type(value).__name__} = {value!r}`, in a class with @dataclass above it."
            )


def public_name(cls: type) -> str:
    """Return the shortest import path of `cls`. The group files use that one, and it survives moving the class."""
    parts = cls.__module__.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if getattr(__import__(package, fromlist=["_"]), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__name__}"


def field_names(cls: type) -> set[str]:
    return {field.name for field in fields(cls)}


def field_defaults(cls: Any) -> dict[str, Any]:
    return {field.name: field.default for field in fields(cls) if field.default is not MISSING}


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
    values: Any = OmegaConf.to_container(composed, resolve=True)
    return dict(values)


@cache
def _shipped_classes(group: str) -> dict[str, str]:
    """Map each class that the group's files name to its shortest choice. Composing every choice would be slow."""
    classes: dict[str, str] = {}
    for choice in sorted(options(group), key=len):
        values = yaml.safe_load((FOLDER / group / f"{choice}.yaml").read_text(encoding="utf-8"))
        if target := values.get(group, values).get(TARGET):
            classes.setdefault(target, choice)
    return classes


def _import_advice(target: str) -> str:
    module = target.partition(".")[0]
    path, _, name = target.rpartition(".")
    if path in sys.modules and (close := get_close_matches(name, vars(sys.modules[path]), 1)):
        return f"Did you mean {path}.{close[0]}?"
    if module in sys.modules or find_spec(module) is not None:
        return f"Python finds {module}, so check the rest of the name, and that its file runs without an error."
    if PathFinder.find_spec(module, [str(Path.cwd())]) is not None:
        return f"{module} is in the working directory, where vla-rl does not look. Run `export PYTHONPATH=.` first."
    return f"Add the folder that holds {module} to PYTHONPATH."
