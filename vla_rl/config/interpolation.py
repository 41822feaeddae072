"""Resolve `${seed}`, `${oc.env:HOME}` and `${now:%H-%M}` in recipes and arguments, through OmegaConf."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from vla_rl.config.arguments import TARGET, escaped
from vla_rl.config.text import RawValue, YamlScalar
from vla_rl.contracts import InputError

MAX_INTERPOLATIONS = 100
MAX_CHARACTERS = 2_000  # of a value with an interpolation, before and after it is resolved

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")  # to one key; each leading dot goes up a level
_UNRESOLVED = "???"
_SHELL_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)(/|$)")

Place = tuple[Any, ...]  # the keys and list indices that lead to a value


def interpolate(values: dict[str, Any], defaults: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Return `values` with every interpolation resolved. An interpolation may also name a key of `defaults()`.

    Only what a user typed is resolved, never a stored value. Each interpolation is resolved once, after those that it
    names, so that a chain of them cannot grow without bound.
    """
    scalars = dict(_scalars(values, ()))
    waiting = {place: raw for place, raw in scalars.items() if "${" in raw.text}
    quoted = {_key(place) for place, raw in scalars.items() if raw.is_quoted and place not in waiting}
    if not waiting:
        return values
    if len(waiting) > MAX_INTERPOLATIONS:
        raise InputError(f"The settings hold {len(waiting)} interpolations, and at most {MAX_INTERPOLATIONS} are read.")
    setup_globals()  # Hydra's resolvers, such as `now`
    tree = OmegaConf.create(_literal(dict(defaults())))
    for place, value in _by_key(values):
        OmegaConf.update(tree, _key(place), _literal(value), merge=False)
    while waiting:
        before = len(waiting)
        for place, typed in list(waiting.items()):
            if (found := _resolve(tree, _key(place), typed)) != _UNRESOLVED:
                if isinstance(found, str) and _is_text(place, typed, quoted):
                    quoted.add(_key(place))
                    resolved = type(typed)(f"'{found}'")
                else:
                    resolved = _as_typed(found, typed)
                values = _replaced(values, place, resolved)
                del waiting[place]
        if len(waiting) == before:
            raise InputError(f"The interpolations of {', '.join(map(_key, waiting))} go round in a circle.")
    return values


def _resolve(tree: DictConfig, key: str, typed: RawValue) -> Any:
    """Return the value of `key` and store it in `tree`, or return `_UNRESOLVED` if it must wait for another key."""
    found: Any = typed.content
    try:
        if len(found) <= MAX_CHARACTERS:
            OmegaConf.update(tree, key, found, merge=False)
            found = OmegaConf.select(tree, key, throw_on_missing=True)
            if OmegaConf.is_config(found):
                found = OmegaConf.to_container(found, resolve=True, throw_on_missing=True)
    except (InterpolationToMissingValueError, MissingMandatoryValue):
        found = _UNRESOLVED
    except (OmegaConfBaseException, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{key}={typed.content[:200]} cannot be resolved: {cause}. Name a key, as in ${{seed}}, or a variable, "
            "as in ${oc.env:HOME}. Write \\${ for the text itself."
        ) from error
    if isinstance(found, str) and f"'{TARGET}'" in found:
        raise InputError(f"{key} has a whole section inside its text. Name one key of it, as in ${{algo.epochs}}.")
    if len(str(found)) > MAX_CHARACTERS:
        raise InputError(f"{key} has an interpolation and more than {MAX_CHARACTERS:,} characters. Shorten it.")
    OmegaConf.update(tree, key, _literal(found), merge=False)
    return found


def _scalars(value: Any, place: Place) -> Iterator[tuple[Place, RawValue]]:
    """Yield every raw value within `value`, with its place. Refuses a shell's `$NAME` in a file."""
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars(each, (*place, name))
    elif isinstance(value, YamlScalar) and (variable := _SHELL_VARIABLE.match(value.text)):
        raise InputError(
            f"{_key(place)} is {value.text}, but no shell expands a file. Write ${{oc.env:{variable[1]}}}, "
            "or put quotes around it if the $ is meant."
        )
    elif isinstance(value, RawValue):
        yield place, value


def _is_text(place: Place, typed: RawValue, quoted: set[str]) -> bool:
    """Return whether the user's quotes make an interpolation's result text, even if it looks like 1.10."""
    if typed.is_quoted and not isinstance(typed, YamlScalar):  # in YAML, the quotes may be there only for the braces
        return True
    if (reference := _REFERENCE.fullmatch(typed.content)) is None:
        return False
    dots, name = reference.groups()
    parent = _key(place).split(".")[: -len(dots)] if dots else []
    return ".".join([*parent, name]) in quoted


def _by_key(values: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    for name, section in values.items():
        if isinstance(section, dict):
            yield from (((name, key), value) for key, value in section.items())
        else:
            yield (name,), section


def _literal(value: Any) -> Any:
    """Return `value` in a form that OmegaConf can hold, and will not resolve."""
    if isinstance(value, dict):
        return {str(name): _literal(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(each) for each in value]
    if isinstance(value, RawValue):
        return _UNRESOLVED if "${" in value.text else value.content
    return value if isinstance(value, int | float | None) else escaped(str(value))


def _as_typed(found: Any, typed: RawValue) -> Any:
    """Return `found` as if the user had typed it in place of the interpolation."""
    if isinstance(found, dict):
        return {name: _as_typed(each, YamlScalar("")) for name, each in found.items()}
    if isinstance(found, list):
        return [_as_typed(each, YamlScalar("")) for each in found]
    if not isinstance(found, str):
        return found
    if re.fullmatch(r"\$\{[^$]*\}", typed.content):  # YAML may need quotes around it, which say nothing of its type
        return RawValue(found) if found.startswith(("[", "{")) else type(typed)(found)
    return type(typed)(f"'{found}'" if typed.is_quoted else found)


def _replaced(value: Any, place: Place, new: Any) -> Any:
    if not place:
        return new
    copy = value.copy()
    copy[place[0]] = _replaced(value[place[0]], place[1:], new)
    return copy


def _key(place: Place) -> str:
    return ".".join(map(str, place))
