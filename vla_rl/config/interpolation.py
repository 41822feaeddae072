"""`${seed}`, `${oc.env:HOME}` and `${now:%H-%M}` in recipes and arguments, which OmegaConf resolves."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from vla_rl.config.arguments import TARGET, escaped
from vla_rl.config.text import Typed, Written
from vla_rl.contracts import InputError

MAX_INTERPOLATIONS = 100
MAX_CHARACTERS = 2_000  # of a value that has one, before and after

_UNRESOLVED = "???"
_SHELL_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)(/|$)")

Place = tuple[Any, ...]


def interpolate(values: dict[str, Any], defaults: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """`values` with every interpolation resolved. One may also name a key of `defaults()`.

    Only what a user typed is resolved, never a stored value. Each is resolved once, after those that it names,
    so that a chain of them cannot grow without bound.
    """
    waiting = dict(_find(values, ()))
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
                values = _replaced(values, place, _as_typed(found, typed))
                del waiting[place]
        if len(waiting) == before:
            raise InputError(f"The interpolations of {', '.join(map(_key, waiting))} go round in a circle.")
    return values


def _resolve(tree: DictConfig, key: str, typed: Typed) -> Any:
    """The value of `key`, which stays in `tree`, or `_UNRESOLVED` if it must wait for another."""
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


def _find(value: Any, place: Place) -> Iterator[tuple[Place, Typed]]:
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find(each, (*place, name))
    elif isinstance(value, Written) and (variable := _SHELL_VARIABLE.match(value.text)):
        raise InputError(
            f"{_key(place)} is {value.text}, but no shell expands a file. Write ${{oc.env:{variable[1]}}}, "
            "or put quotes around it if the $ is meant."
        )
    elif isinstance(value, Typed) and "${" in value.text:
        yield place, value


def _by_key(values: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    for name, section in values.items():
        if isinstance(section, dict):
            yield from (((name, key), value) for key, value in section.items())
        else:
            yield (name,), section


def _literal(value: Any) -> Any:
    """`value` in a form that OmegaConf holds, and does not resolve."""
    if isinstance(value, dict):
        return {str(name): _literal(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(each) for each in value]
    if isinstance(value, Typed):
        return _UNRESOLVED if "${" in value.text else value.content
    return value if isinstance(value, int | float | None) else escaped(str(value))


def _as_typed(found: Any, typed: Typed) -> Any:
    """As if the user had typed `found` in place of the interpolation."""
    if isinstance(found, dict):
        return {name: _as_typed(each, Written("")) for name, each in found.items()}
    if isinstance(found, list):
        return [_as_typed(each, Written("")) for each in found]
    if not isinstance(found, str):
        return found
    if re.fullmatch(r"\$\{[^$]*\}", typed.content):  # YAML may need quotes around it, which say nothing of its type
        return Typed(found) if found.startswith(("[", "{")) else type(typed)(found)
    return type(typed)(f"'{found}'" if typed.is_quoted else found)


def _replaced(value: Any, place: Place, new: Any) -> Any:
    if not place:
        return new
    copy = value.copy()
    copy[place[0]] = _replaced(value[place[0]], place[1:], new)
    return copy


def _key(place: Place) -> str:
    return ".".join(map(str, place))
