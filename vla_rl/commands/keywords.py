"""Python keywords as a command's arguments: `train(seed=1, sim=("libero", {"suite": "libero_goal"}))`.

Keywords are written out as `key=value` arguments, so they pass the same checks as a command line. Text is quoted and
escaped on the way, so that none of it is read as a number, a null, a list or an interpolation.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import yaml

from vla_rl.config.arguments import GROUPS, TARGET, as_argument, by_key, escaped
from vla_rl.contracts import InputError
from vla_rl.envs.config import HostedConfig

T = TypeVar("T")


def takes_keywords(command: Callable[..., T]) -> Callable[..., T]:
    """Let a function of `key=value` strings also take keywords, as `to_arguments` reads them."""

    @wraps(command)
    def call(*arguments: str, **settings: Any) -> T:
        return command(*to_arguments(arguments, settings))

    del call.__wrapped__  # so that `help` shows the keywords
    return call


def to_arguments(arguments: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    """Return `arguments`, followed by the `key=value` form of `settings`, which therefore win.

    A section takes a dict of its keys. A group, such as `sim`, also takes the name of a choice, a config class, or a
    pair of either with a dict.
    """
    for argument in arguments:
        if not isinstance(argument, str):
            raise InputError(f"{argument!r} is not a key=value string. Give other values as keywords, such as seed=1.")
    combined = list(arguments)
    for key, value in settings.items():
        combined += _section(key, value)
    return _with_main_simulator(combined)


def _section(name: str, value: Any) -> Iterator[str]:
    if name in GROUPS and isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping):
        yield from _section(name, value[0])
        value = value[1]
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield _argument(f"{name}.{key}", each)
    elif name in GROUPS and isinstance(value, type):
        yield _argument(f"{name}.{TARGET}", value)
    elif name not in (*GROUPS, "recipe"):
        yield _argument(name, value)
    elif isinstance(value, str | os.PathLike):
        yield f"{name}={os.fspath(value)}"  # a choice is always text, and is never interpolated
    elif value is not None:
        raise InputError(
            f"{name} is {value!r:.200}, but it must be a name, a config class, a dict of keys, or a pair such as "
            f'{name}=("NAME", {{"KEY": VALUE}}). Give a class itself, and not an instance of it.'
        )


def _argument(key: str, value: Any) -> str:
    if key.endswith(f".{TARGET}") and isinstance(value, type | str):
        return f"{key}={value if isinstance(value, str) else _import_path(key, value)}"
    if isinstance(value, str):
        return as_argument(key, value)
    if isinstance(value, os.PathLike):
        return as_argument(key, os.fspath(value))
    return f"{key}={escaped(_as_yaml(key, value))}"


def _as_yaml(key: str, value: Any) -> str:
    """Write `value` in YAML's flow style, with all text in quotes."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and math.isinf(value):
        return ".inf" if value > 0 else "-.inf"
    if isinstance(value, int | float) and not math.isnan(value):
        return str(value)
    if isinstance(value, str):
        return yaml.safe_dump(str(value), default_style="'", allow_unicode=True, width=sys.maxsize).strip()
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(_as_yaml(key, each) for each in value)}]"
    if isinstance(value, Mapping):
        entries = (f"{_as_yaml(key, name)}: {_as_yaml(f'{key}.{name}', each)}" for name, each in value.items())
        return f"{{{', '.join(entries)}}}"
    raise InputError(
        f"{key} holds {value!r:.200}, which a run's config.yaml cannot store. Give text, a path, a number, a bool, "
        "None, or a list or dict of those."
    )


def _import_path(key: str, cls: type) -> str:
    if getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is not cls:
        raise InputError(
            f"{key} is {cls.__qualname__}, which {cls.__module__} does not hold under that name. A run stores a class "
            "by its name, so define it at the top level of a module, script or notebook, and give its last definition."
        )
    return f"{cls.__module__}.{cls.__qualname__}"


def _with_main_simulator(arguments: list[str]) -> list[str]:
    """Keep a simulator that the running script or notebook defines in this process: no worker can import it."""
    given = by_key(arguments)
    module, _, name = given.get(f"sim.{TARGET}", "").rpartition(".")
    cls = getattr(sys.modules["__main__"], name, None) if module == "__main__" else None
    if not (isinstance(cls, type) and issubclass(cls, HostedConfig)):
        return arguments
    if given.get("sim.workers", "0") != "0":
        raise InputError(
            f"{name} is defined in the running script or notebook, which a worker process cannot import. Move it to a "
            "module of its own, or leave out sim.workers."
        )
    return [*arguments, "sim.workers=0"]
