"""The `key=value` arguments of a command."""

import re
from collections.abc import Sequence
from typing import Any

from vla_rl.config.text import Typed
from vla_rl.contracts import InputError, unknown

GROUPS = ("algo", "sampler", "sim", "policy", "robot", "reward", "logger", "runtime")
TARGET = "_target_"


def by_key(arguments: Sequence[str]) -> dict[str, str]:
    """The text of each key. As in Hydra, a key that is typed again replaces its earlier value."""
    texts: dict[str, str] = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals or key.startswith("-"):
            name = key.lstrip("-")
            example = f"{name}={text or 'VALUE'}" if key.startswith("--") and name else "seed=1"
            raise InputError(
                f"'{argument}' is not of the form key=value, such as {example}. "
                "Put quotes around an argument that has spaces. See --help."
            )
        if key == "recipe" and texts.get(key, text) != text:
            raise InputError(f"recipe is given twice, as {texts[key]} and {text}. A command takes one.")
        if "." in key and (entry := next((other for other in texts if other.startswith(f"{key}.")), None)):
            raise InputError(f"{key} comes after {entry}, which it might replace. Put {key} first.")
        texts[key] = text
    return texts


def split_arguments(arguments: Sequence[str], sections: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """The group choices, and the other values by section."""
    choices: dict[str, str] = {}
    typed: dict[str, Any] = {}
    for key, text in by_key(arguments).items():
        section, _, name = key.partition(".")
        if section not in (*sections, "recipe") or (section == "recipe" and name):
            raise unknown("key", section if name else key, [*sections, "recipe"])
        if key in (*GROUPS, "recipe"):
            choices[key] = Typed(text).content
        elif not name:
            typed[key] = Typed(text)
        elif isinstance(typed.setdefault(section, {}), dict):
            typed[section][name] = Typed(text).content if name == TARGET else Typed(text)
    return choices, typed


def as_argument(key: str, text: object) -> str:
    """The argument that sets `key` to exactly this text, such as a path."""
    return f"{key}='{escaped(str(text))}'"


def escaped(text: str) -> str:
    """So that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
