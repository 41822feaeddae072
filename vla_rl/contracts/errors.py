"""The errors that reach a user as one message, and the checks of settings that raise them."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable
from dataclasses import field
from typing import Any

# The largest sizes that a setting may have.
MAX_EPISODES = 100_000  # for each task, or in one iteration
MAX_STEPS = 100_000  # actions of one episode
MAX_BATCH = 65_536  # rows of a batch, or slots of a simulator
MAX_WIDTH = 16_384  # units of a layer
MAX_PIXELS = 4_096  # of a frame's side
MAX_GIB = 1_000_000  # of a memory budget


class InputError(Exception):
    """Refused input (exit status 2). The message says what was found, what was expected and what to do."""


class RunError(Exception):
    """A run that cannot usefully go on (exit status 1). The message says why and what to check."""


class EpisodeLost(RunError):
    """An episode was cut short by no fault of the policy's. It has no outcome, and is played again."""


def unknown(what: str, found: object, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `choices`. It suggests the nearest one."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(found), names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listed = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
    return InputError(f"Unknown {what} '{found}'.{hint} Choose from: {listed}.")


def require(condition: bool, key: str, found: object, expected: str) -> None:
    """Unless `condition` holds, raise an `InputError` that reads "KEY is FOUND, but it must be EXPECTED"."""
    if not condition:
        raise InputError(f"{key} is {found!r}, but it must be {expected}.")


def require_spelling(instance: object, base: type, *hooks: str) -> None:
    """Refuse a method whose name is nearly that of an optional hook of `base`, if that hook is not overridden."""
    cls = type(instance)
    added = [name for name in set(dir(cls)) - set(dir(base)) if name[0] != "_" and callable(getattr(cls, name))]
    for hook in hooks:
        if getattr(cls, hook) is getattr(base, hook) and (close := difflib.get_close_matches(hook, added, 1, 0.9)):
            raise InputError(f"{cls.__name__}.{close[0]} is never called by vla-rl. Rename it, if you meant {hook}.")


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """Refuse unless the top-level `modules` of an optional extra are installed. Imports nothing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"{needed_by} needs the '{extra}' extra, but {module} is not installed. In the vla-rl "
                f"checkout, run `make install`, or `pip install '.[{extra}]'` for your own environment."
            )


def bounded(
    default: Any, *, ge: float | None = None, gt: float | None = None, le: float | None = None, lt: float | None = None
) -> Any:
    """Return a dataclass field whose value is refused outside these bounds when settings are read.

    The bounds do not apply to null, and hold for each entry of a tuple. A subclass that changes the default keeps them.
    """
    bounds = {name: bound for name, bound in {"ge": ge, "gt": gt, "le": le, "lt": lt}.items() if bound is not None}
    return field(default=default, metadata={"bounds": bounds})
