"""Finding the actions, the state and success among a dataset's arrays, as its conventions name them.

Every reader describes its arrays by `widths`: the numbers in one step of each, by key.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from vla_rl.contracts import AXIS_ANGLE, ActionSpec, Conventions, InputError, unknown
from vla_rl.contracts.conventions import axis_angle, quaternion
from vla_rl.data.demonstration import corrupt

NO_OUTCOME = "{} is not just 0 and 1, so it does not tell the outcome"


_FIXED_SIZES = {"eef_pos": 3, "eef_quat": 4, AXIS_ANGLE: 3}


_ROUNDING = 1e-6  # float32 can put a half turn this far on the wrong side of π


_COLUMN = re.compile(r"(?P<key>.+?)(\[((?P<index>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)\])?(?P<wxyz>:wxyz)?")


_SAME_RATE = 0.01  # as a share: 29.97 is 30


@dataclass(frozen=True)
class Column:
    """Some coordinates of a stored array, in the order in which they are wanted."""

    key: str
    size: int  # of the whole array
    coordinates: tuple[int, ...]


Columns = Sequence[Column]
"""Columns that are joined side by side into one vector."""


def whole_column(key: str, widths: Mapping[str, int]) -> Columns:
    return [Column(key, widths[key], tuple(range(widths[key])))]


def width(columns: Columns) -> int:
    return sum(len(each.coordinates) for each in columns)


def read_columns(columns: Columns, read: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    """Return `[T, width]` for the episode `name`. `read` returns an array `[T, n]` by its key."""
    parts = []
    for each in columns:
        if (values := read(each.key)).shape[1] != each.size:
            raise corrupt(name, f"{each.key} has shape {list(values.shape)}, not {each.size} numbers a step")
        parts.append(values.take(each.coordinates, axis=1))
    return np.concatenate(parts, axis=1)


def named_columns(conventions: Conventions, widths: Mapping[str, int], source: str) -> dict[str, Columns]:
    """Resolve each entry of `conventions.columns`. The caller splits an entry for the whole `state` into fields."""
    named: dict[str, Columns] = {}
    for name, texts in conventions.columns.items():
        if name not in (known := (*conventions.state, "state", "action", "success")):
            raise InputError(f"{unknown('entry of `columns`', name, known)} Or list it under `state` too.")
        where = f"columns.{name} in data.conventions"
        listed = texts if isinstance(texts, list | tuple) else [texts]
        named[name] = columns = [_column(str(text), where, widths, source) for text in listed]
        expected = 1 if name == "success" else _FIXED_SIZES.get(name, max(width(columns), 1))
        if width(columns) != expected:
            raise InputError(
                f"{where} takes {width(columns)} numbers from {source}, but it must take {expected}. "
                "Choose them as COLUMN[START:STOP]."
            )
    return named


def _column(text: str, where: str, widths: Mapping[str, int], source: str) -> Column:
    """Parse `KEY`, `KEY[N]` or `KEY[START:STOP]`, followed by `:wxyz` for a quaternion that is stored in that order."""
    if text in widths:
        return whole_column(text, widths)[0]
    if (found := _COLUMN.fullmatch(text)) is None or found["key"] not in widths:
        raise InputError(f"{where} names '{text}', but {source} has only {', '.join(widths)}. Name one of those.")
    size = widths[found["key"]]
    index, start, stop = (None if found[part] is None else int(found[part]) for part in ("index", "start", "stop"))
    if index is not None:
        start, stop = index, index + 1 or None
    chosen = tuple(range(size)[start:stop])
    if not chosen or max(abs(start or 0), abs(stop or 0)) > size:
        raise InputError(f"{where} names '{text}', but {found['key']} has {size} numbers. Choose within [0:{size}].")
    if found["wxyz"] and len(chosen) != 4:
        raise InputError(f"{where} names '{text}', which is {len(chosen)} numbers. A quaternion has 4.")
    return Column(found["key"], size, (*chosen[1:], chosen[0]) if found["wxyz"] else chosen)


def success_from_flags(values: np.ndarray) -> bool | None:
    """Return whether an episode's flags or sparse rewards ever mark success, or None if they are not all 0 or 1."""
    known = values[~np.isnan(values.astype(np.float64))]
    return bool(known.any()) if len(known) and np.isin(known, (0, 1)).all() else None


def resolve_rate(action: ActionSpec, stated: bool, found: float | None, source: str) -> tuple[ActionSpec, list[str]]:
    """Return `action` at the rate `found` in the data, unless the conventions `stated` one, and any notes on that."""
    if found is None or abs(found - action.rate_hz) <= _SAME_RATE * found:
        return action, []
    if not stated:
        return replace(action, rate_hz=found), []
    return action, [
        f"{source} says {found:g} frames a second, and each is taken for one action at the {action.rate_hz:g} Hz of "
        "data.conventions. That is right for published LIBERO datasets, whose fps is not their control rate. "
        f"If this one was recorded at {found:g} Hz, give `rate_hz: {found:g}`, or the policy acts at the wrong pace."
    ]


def split_state_vector(
    vector: Columns, fields: Sequence[str], given: Mapping[str, int], source: str
) -> dict[str, Columns]:
    """Split a state vector into `fields`, whose sizes are `given` or fixed. One of unknown size takes the rest."""
    total, sizes = width(vector), {name: given.get(name, _FIXED_SIZES.get(name, 0)) for name in fields}
    unsized = [name for name, size in sizes.items() if not size]
    if len(unsized) > 1:
        raise InputError(
            f"{source} does not say how its {total} state numbers divide between {' and '.join(unsized)}. "
            f"Give all but one size, as in data.state_sizes='{{{unsized[0]}: N}}'."
        )
    sizes |= dict.fromkeys(unsized, max(total - sum(sizes.values()), 1))
    if sum(sizes.values()) != total:
        raise InputError(
            f"The state of {source} has {total} numbers, which cannot be {', '.join(fields) or 'no field'}. "
            "Correct `state` in data.conventions, or name each field's numbers under `columns`."
        )
    numbers = iter([replace(each, coordinates=(n,)) for each in vector for n in each.coordinates])
    return {name: list(islice(numbers, size)) for name, size in sizes.items()}


def observed_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return `sizes` as an `EnvSpec` states them, with a quaternion in place of a rotation vector."""
    return dict(("eef_quat", 4) if name == AXIS_ANGLE else (name, size) for name, size in sizes.items())


def observed_state(fields: Mapping[str, np.ndarray], branch: str, name: str) -> dict[str, np.ndarray]:
    """Return the observation's state from which `Conventions.state_vector` would make these stored `fields` again."""
    state = {field: each if each.dtype.kind == "f" else each.astype(np.float32) for field, each in fields.items()}
    if (stored := state.pop(AXIS_ANGLE, None)) is not None:
        with np.errstate(invalid="ignore"):  # `Demonstration.check` names what is not finite
            quat = quaternion(stored)
        if branch == "shortest":
            quat[(quat[:, 3] < 0) & (quat[:, 3] > -_ROUNDING), 3] = 0.0
        if (np.abs(axis_angle(quat, branch) - stored)[np.isfinite(quat).all(axis=1)] > 1e-4).any():
            raise InputError(
                f"{name} holds rotation vectors that `axis_angle: {branch}` never gives. "
                "Correct `axis_angle` or `state` in data.conventions."
            )
        state["eef_quat"] = quat
    return state


def require_action_size(action: ActionSpec, found: int, source: str) -> None:
    if found != action.size:
        raise InputError(
            f"The actions of {source} have {found} numbers, and data.conventions describes {action.size}. "
            "Give the conventions that the dataset was recorded with, or name its actions under `columns`."
        )
