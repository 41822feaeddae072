"""Build typed dataclasses from raw or stored values. The type of a field decides what its text means."""

import re
import reprlib
import types
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from vla_rl.config.text import MAX_DEPTH, RawValue, YamlScalar, parse_yaml
from vla_rl.contracts import InputError, unknown

T = TypeVar("T")
Bounds = Mapping[str, float]

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_LARGEST = 2**63 - 1
_NULLS = ("null", "None")
_NUMBER = re.compile(r"[-+]?(\d+(_\d{3})*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_AMBIGUOUS = re.compile(r"yes|no|on|off|[-+]?0\d+", re.IGNORECASE)
_INFINITY = {".inf": float("inf"), "-.inf": -float("inf")}


def build(cls: type[T], values: Mapping[Any, Any], prefix: str) -> T:
    """Return an instance of the dataclass `cls` with these `values`. Errors name a key as `prefix` + field.

    A key with dots, such as `kwargs.size`, sets one entry on top of the table that `kwargs` gives.
    """
    hints = get_type_hints(cls)
    known = {field.name: field for field in fields(cls) if field.init}  # type: ignore[arg-type]
    given: dict[str, Any] = {}
    for name in sorted(values, key=lambda name: str(name).count(".")):
        table, *path = str(name).split(".")
        if len(path) > MAX_DEPTH:
            raise InputError(f"A key of {prefix}{table} nests more than {MAX_DEPTH} levels deep.")
        if table not in known or not all(path) or (path and _option_for({}, hints[table]) is None):
            raise unknown("key", f"{prefix}{name}", [prefix + each for each in known])
        given = _with_entry(given, [table, *path], values[name], prefix)
    for name, field in known.items():
        if name not in given and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{prefix}{name} is missing. Add it.")
    return cls(**{name: convert(given[name], hints[name], prefix + name, bounds_of(cls, name)) for name in given})


def convert(value: Any, hint: Any, key: str, bounds: Bounds | None = None) -> Any:
    """Return `value` as the type `hint`. Refuses another type or a number outside `bounds`, and names it `key`."""
    options, bounds = _options(hint), bounds or {}
    if not all(map(_is_scalar, options)):
        value = unpack(value, key)
    is_table = _option_for({}, hint) is not None
    if isinstance(value, RawValue) and not value.content.strip():
        if is_table and value == YamlScalar(""):  # a heading with nothing under it
            value = {}
        elif not value.is_quoted or type(None) in options:
            raise _empty(key, type(None) in options or Any in options)
    if value is None or (isinstance(value, RawValue) and value.text in _NULLS):
        if type(None) in options or Any in options:
            return None
        value = {} if is_table else None
    if not all(map(_is_known, options)):
        return _untyped(value, key)

    kind = _option_for(value, hint)
    if isinstance(value, dict) and kind is not None:
        return _table(value, kind, key, bounds)
    if isinstance(value, list | tuple) and kind is not None:
        return _sequence(value, kind, key, bounds)
    if is_dataclass(value) and not isinstance(value, RawValue):
        return value
    if value is not None and not isinstance(value, dict | list | tuple):
        text = value.content if isinstance(value, RawValue) else str(value)
        if float in options and not bounds and (text in _INFINITY or value in _INFINITY.values()):
            return _INFINITY.get(text, value)  # an open end of a range, as YAML spells it
        scalars = [option for option in options if _is_scalar(option) and option is not type(None)]
        for option in sorted(scalars, key=lambda option: option is str):
            with suppress(ValidationError):
                return _scalar(text, option, key, bounds)
    raise _refusal(value, options, key)


def unpack(value: Any, key: str) -> Any:
    """Return the list or table that an argument such as `[a,b]` spells. Any other value is returned as it is."""
    if not isinstance(value, RawValue) or not value.text.startswith(("[", "{")):
        return value
    try:
        return parse_yaml(value.text, key)
    except yaml.YAMLError as error:
        typed = f"{key}={value.text[:200]}"
        if value.text.startswith("{"):
            raise InputError(f"{typed} is not a valid table. Set each entry as {key}.NAME=VALUE.") from error
        raise InputError(f"{typed} is not a valid list. Write it as {key}=[a,b].") from error


def bounds_of(cls: type, name: str) -> Bounds:
    """Return the bounds that `bounded` gave the field `name`, in `cls` or in a base class."""
    declared = (vars(base).get("__dataclass_fields__", {}).get(name) for base in cls.__mro__)
    return next((field.metadata["bounds"] for field in declared if field and "bounds" in field.metadata), {})


def _scalar(text: str, kind: Any, key: str, bounds: Bounds) -> Any:
    """Raises a ValidationError for text of another type, and an InputError for a number out of bounds."""
    if get_origin(kind) is Literal:
        return _adapter(kind).validate_python({str(choice): choice for choice in get_args(kind)}.get(text))
    if kind not in (int, float):
        return _adapter(kind).validate_python(text)
    number = _adapter(float, allow_inf_nan=False).validate_python(text)
    if kind is int:  # 1e5 is one, and a float would round a long seed
        number = _adapter(int).validate_python(number if "e" in text.lower() else text)
    limits = ({"ge": -_LARGEST, "le": _LARGEST} if kind is int and abs(number) > _LARGEST else {}) | dict(bounds)
    try:
        return _adapter(kind, **limits).validate_python(number)
    except ValidationError as error:
        expected = " and ".join(f"{words} {limits[name]:,}" for name, words in _BOUNDS.items() if name in limits)
        raise InputError(f"{key} is {reprlib.repr(number)}, but it must be {expected}.") from error


@cache
def _adapter(kind: Any, **constraints: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, Field(**constraints)])


def _table(value: dict[Any, Any], kind: Any, key: str, bounds: Bounds) -> Any:
    _refuse_missing_space(value, key)
    if is_dataclass(kind):
        return build(kind, value, f"{key}.")  # type: ignore[arg-type]
    of_keys, of_values = get_args(kind) or (Any, Any)
    names = {name: name if of_keys in (Any, str) else convert(name, of_keys, f"A key of {key}") for name in value}
    if of_values is Any:
        return {names[name]: _entry(each, f"{key}.{name}") for name, each in value.items()}
    return {names[name]: convert(each, of_values, f"{key}.{name}", bounds) for name, each in value.items()}


def _sequence(value: Sequence[Any], kind: Any, key: str, bounds: Bounds) -> Any:
    is_tuple, kinds = (get_origin(kind) or kind) is tuple, get_args(kind) or (Any, ...)
    if not is_tuple or kinds[-1] is ...:
        kinds = kinds[:1] * len(value)
    if len(kinds) != len(value):
        raise InputError(f"{key} has {len(value)} entries, but it must have {len(kinds)}.")
    items = [convert(each, kinds[place], f"{key}[{place}]", bounds) for place, each in enumerate(value)]
    return tuple(items) if is_tuple else items


def _untyped(value: Any, key: str, is_inner: bool = False) -> Any:
    """Convert the value of a field of type `Any`, which parses text itself. Only a plain number becomes one."""
    if isinstance(value, dict):
        _refuse_missing_space(value, key)
        return {name: _untyped(each, f"{key}.{name}", True) for name, each in value.items()}
    if isinstance(value, list):
        return [_untyped(each, key, True) for each in value]
    if not isinstance(value, RawValue):
        return value
    if not value.text:
        raise _empty(key, True)
    if not isinstance(value, YamlScalar) or _AMBIGUOUS.fullmatch(value.text):
        return value.content
    found = _guess_type(value)
    loses_text = type(found) in (int, float) and str(found) != value.text  # a folder may be named 1.10 or 2024_01
    return value.text if loses_text and (not is_inner or "_" in value.text) else found


def _entry(value: Any, key: str) -> Any:
    """Convert an entry of a table such as `sim.kwargs`. It has no declared type, so ambiguous text is refused."""
    value = unpack(value, key)
    if isinstance(value, dict):
        return _table(value, dict, key, {})
    if isinstance(value, list):
        return [_entry(each, key) for each in value]
    if not isinstance(value, RawValue):
        return value
    if not value.text:
        raise _empty(key, True)
    if _AMBIGUOUS.fullmatch(value.text):
        other = "true or false" if value.text.isalpha() else "the number without its leading zero"
        raise InputError(
            f"{key} is {value.text}, which could be text or not. Write {other}, or '{value.text}' in quotes."
        )
    return _guess_type(value)


def _guess_type(value: RawValue) -> Any:
    text = value.text
    if text in _NULLS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if len(text) < 100 and _NUMBER.fullmatch(text):
        return float(text) if set(text) & set(".eE") else int(text)
    return _INFINITY.get(text, value.content)


def _with_entry(table: Any, path: list[str], value: Any, prefix: str) -> dict[str, Any]:
    table = unpack(table, prefix[:-1])
    table = table if isinstance(table, dict) else {}
    name, *rest = path
    return table | {name: _with_entry(table.get(name), rest, value, f"{prefix}{name}.") if rest else value}


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def _option_for(value: Any, hint: Any) -> Any:
    """Return the member of the union `hint` that can hold `value`, which is a table or a list, or None."""
    for option in _options(hint):
        origin = get_origin(option) or option
        if (origin in (dict, Mapping) or is_dataclass(option)) if isinstance(value, dict) else _is_sequence(option):
            return option
    return None


def _is_sequence(option: Any) -> bool:
    return (get_origin(option) or option) in (list, tuple, Sequence)


def _is_scalar(option: Any) -> bool:
    return option in _SCALARS or option is type(None) or get_origin(option) is Literal


def _is_known(option: Any) -> bool:
    return _is_scalar(option) or _is_sequence(option) or _option_for({}, option) is not None


def _refuse_missing_space(table: Mapping[Any, Any], key: str) -> None:
    if glued := [name for name in table if table[name] == YamlScalar("") and re.search("[:=]", str(name))]:
        raise InputError(f"{key} holds '{glued[0]}' without a value. Write {{name: value}}, with the space.")


def _empty(key: str, is_optional: bool) -> InputError:
    clear = ", write null to clear it" if is_optional else ""
    return InputError(
        f"{key} is empty, as it would be from a variable that is not set. Give a value{clear}, or leave it out."
    )


def _refusal(value: Any, options: Sequence[Any], key: str) -> InputError:
    found = _as_text(value)
    choices = [str(choice) for option in options if get_origin(option) is Literal for choice in get_args(option)]
    if choices and isinstance(found, str):
        return unknown(key, found, choices)
    shown = "null" if found is None else reprlib.repr(found)
    if _option_for({}, options[0]) is not None:
        return InputError(f"{key} is {shown}, but it must hold names and values. Set {key}.NAME=VALUE.")
    words: dict[Any, str] = {**_SCALARS, type(None): "null"}
    expected = [
        "a list such as [a,b]" if _is_sequence(option) else words.get(option) or " or ".join(choices) or "a table"
        for option in options
    ]
    return InputError(f"{key} is {shown}, but it must be {', or '.join(expected)}.")


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_text(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_as_text(each) for each in value]
    return value.content if isinstance(value, RawValue) else value
