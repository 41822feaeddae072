"""Building a typed dataclass from YAML values and command-line text."""

import math
import types
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import unknown

T = TypeVar("T")
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Typed:
    """What a user typed after `=`. The field's type decides its meaning, so that a path stays as typed."""

    text: str


def build(cls: type[T], values: Mapping[str, Any], prefix: str) -> T:
    """An instance of the dataclass `cls`. Errors name keys as `prefix` + field."""
    hints = get_type_hints(cls)
    names = [field.name for field in fields(cls) if field.init]  # type: ignore[arg-type]
    for name in values:
        if name not in names:
            raise unknown("key", f"{prefix}{name}", [prefix + each for each in names])
    return cls(**{name: convert(value, hints[name], prefix + name) for name, value in values.items()})


def convert(value: Any, hint: Any, key: str) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
    kind = next(option for option in options if option is not type(None))
    if isinstance(value, Typed):
        value = _parse(value.text, kind, key)
    if value is None and (type(None) in options or kind is Any):
        return None
    if kind not in _EXPECTED:
        return value
    converted = _scalar(value, kind)
    if converted is None:
        expected = _EXPECTED[kind] + (", or null" if type(None) in options else "")
        raise InputError(f"{key} is {'null' if value is None else repr(value)}, but it must be {expected}.")
    return converted


def _parse(text: str, kind: Any, key: str) -> Any:
    if text in ("null", "None", ""):
        return None
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # Hydra's quoting
        return text[1:-1]
    if kind in _EXPECTED or not text.startswith(("[", "{")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{key}={text} is not a valid list. Write it as {key}=[a,b].") from error


def _scalar(value: Any, kind: type) -> Any:
    """`value` as a `kind`, or None. YAML reads 1e-4 as text, so numbers are parsed here."""
    if value is None or isinstance(value, list | dict):
        return None
    if kind is str:
        return str(value)
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    try:
        number = float(str(value))
    except ValueError:
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    return int(value) if kind is int and str(value).isdecimal() else kind(number)
