"""Composing Hydra's config groups, and carrying tuned settings over to another algorithm or sampler."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields
from functools import cache
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import get_class
from omegaconf import OmegaConf

from vla_rl.config.arguments import TARGET
from vla_rl.config.recipes import FOLDER, options
from vla_rl.contracts import unknown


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


TUNED = ("algo", "sampler")
_BY_SAMPLER = "algo_by_sampler"  # in a policy's file: the `algo` keys that another sampler needs with that policy


def compose_policy(choices: Mapping[str, str]) -> dict[str, Any]:
    """`compose_groups`, but what the policy's file sets for its own algorithm and sampler is carried over."""
    values = compose_groups(choices)
    values["algo"] |= values.pop(_BY_SAMPLER, {}).get(choices.get("sampler"), {})
    for group in TUNED:
        own = compose_groups({name: choice for name, choice in choices.items() if name != group})
        values[group] = carry_over(values[group], own[group], values[group])
    if "algo" in choices:  # what its own file sets was not tuned for another algorithm
        values["algo"] = dict(OmegaConf.load(FOLDER / "algo" / f"{choices['algo']}.yaml")) | values["algo"]
    # A policy's file limits the iterations only to make it a short trial, which holds for any algorithm.
    alone = compose_groups({"policy": choices["policy"]})["algo"] if "policy" in choices else {}
    if "iterations" in alone:
        values["algo"] |= {key: alone[key] for key in ("iterations", "episodes") if key in alone}
    return values


def carry_over(values: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without the keys of the class that `old` names which the class of `new` cannot use."""
    before, after = get_class(old[TARGET]), get_class(new[TARGET])
    lost = {field.name for field in fields(before)} - {field.name for field in fields(after)}
    unsuited = after.foreign_keys(before) if hasattr(after, "foreign_keys") else ()
    return {key: value for key, value in values.items() if key not in (*lost, *unsuited)}
