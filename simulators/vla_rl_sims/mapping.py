"""Maps a third-party environment's observations and actions to cameras, state fields and an `ActionSpec`.

Observations are nested dicts or tuples of batched NumPy arrays or tensors. A source is written
`PATH[START:STOP]:OPTION`, such as `policy/table_cam:upside_down` or `policy/pose[3:7]:wxyz`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from vla_rl.contracts import ActionSpec, Array, InputError, RunError, flipped, require, to_numpy, unknown

_SOURCE = re.compile(r"(?P<path>[^\[\]:]+)(\[(?P<start>-?\d+)?:(?P<stop>-?\d+)?\])?(:(?P<option>\w+))?")
_CHANNELS = {1: [0, 0, 0], 3: [0, 1, 2], 4: [0, 1, 2]}
_STATE_SIZES = {"eef_pos": 3, "eef_quat": 4}


class ObservationMap:
    """Reads cameras and state fields from an observation.

    `cameras` gives the source of each role, and `state` that of each field. A source of None is left out.
    """

    def __init__(self, cameras: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self._cameras = {
            role: _Source.parse(f"sim.cameras.{role}", text, "upside_down", sliced=False)
            for role, text in cameras.items()
            if text is not None
        }
        self._state = {
            name: _Source.parse(f"sim.state.{name}", text, "wxyz", sliced=True)
            for name, text in state.items()
            if text is not None
        }

    @property
    def paths(self) -> set[str]:
        return {source.path for source in (*self._cameras.values(), *self._state.values())}

    def read(self, observation: Any, rows: Sequence[int]) -> tuple[dict[str, Array], dict[str, np.ndarray]]:
        """Return copies of these `rows`: frames `[B, H, W, 3]` on their device, and float32 NumPy state `[B, n]`."""
        arrays, index = leaves(observation), list(rows)
        images, state = {}, {}
        for role, source in self._cameras.items():
            pictures = source.find(arrays)[index]
            if _is_float(pictures) and not math.isfinite(pictures.max() - pictures.min()):
                raise RunError(f"The simulator's camera '{role}' ({source.path}) holds NaN or infinite pixels.")
            images[role] = to_frames(pictures, source.option)
        for name, source in self._state.items():
            values = to_numpy(source.find(arrays)[index]).reshape(len(index), -1)[:, source.columns]
            state[name] = (to_xyzw(values) if source.option else values).astype(np.float32)
        return images, state

    def sizes(self, observation: Any) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
        """Return `EnvSpec.cameras` and `EnvSpec.state` from a sample. Refuses a source of the wrong shape or range."""
        arrays = leaves(observation)
        for source in self._cameras.values():
            _check_frames(source, source.find(arrays))
        for name, source in self._state.items():
            _check_columns(source, source.find(arrays), 4 if source.option else _STATE_SIZES.get(name))
        images, state = self.read(observation, [0])
        cameras = {role: (int(frames.shape[1]), int(frames.shape[2])) for role, frames in images.items()}
        return cameras, {name: values.shape[1] for name, values in state.items()}


@dataclass(frozen=True)
class _Source:
    key: str  # the setting, for errors
    path: str
    columns: slice
    option: bool

    @classmethod
    def parse(cls, key: str, text: object, option: str, sliced: bool) -> _Source:
        found = _SOURCE.fullmatch(str(text)) if isinstance(text, (str, int)) else None
        if found is None or found["option"] not in (None, option) or ("[" in str(text) and not sliced):
            columns = " `[START:STOP]` and" if sliced else ""
            raise InputError(
                f"{key} is {text!r}, but it must be a path in the observation, such as group/name, which"
                f"{columns} `:{option}` may follow."
            )
        ends = [None if end is None else int(end) for end in (found["start"], found["stop"])]
        return cls(key, found["path"], slice(*ends), found["option"] is not None)

    def find(self, arrays: Mapping[str, Array]) -> Array:
        if self.path not in arrays:
            shapes = ", ".join(f"{path} {list(array.shape[1:])}" for path, array in arrays.items())
            raise InputError(f"{self.key} names '{self.path}', but the observation holds: {shapes or 'no array'}.")
        return arrays[self.path]


def action_spec(settings: Mapping[str, Any], base: ActionSpec) -> ActionSpec:
    """Return `base`, which has the environment's action size, with the fields of `sim.action` replaced."""
    names = [field.name for field in fields(base) if field.name != "rescaled"]
    for name in settings:
        if name not in names:
            raise unknown("key", f"sim.action.{name}", [f"sim.action.{each}" for each in names])
    expected = f"{base.size}, the size of the environment's actions"
    require(settings.get("size", base.size) == base.size, "sim.action.size", settings.get("size"), expected)
    # Whole numbers become floats, so that 10 and 10.0 are stored alike.
    changes: dict[str, Any] = {name: float(value) if type(value) is int else value for name, value in settings.items()}
    changes["size"] = ActionSpec.size if changes.get("parts") else base.size
    try:
        action = replace(base, **changes)
    except InputError as error:
        raise InputError(f"sim.action is not valid: {error}") from error
    require(action.size == base.size, "The size of all sim.action.parts together", action.size, expected)
    return action


def unknown_action(size: int, rate_hz: float) -> ActionSpec:
    """Return an action with no stated meaning, which every checkpoint that expects a meaning refuses."""
    return ActionSpec(size, "other", "none", "other", "none", 0.0, 0.0, float(rate_hz), 0.0, 0.0)


def camera_roles(names: Sequence[str]) -> dict[str, str]:
    """Return the camera's name for each role.

    The first camera on a hand or wrist is `wrist`, the first other is `scene`, and the rest keep their names.
    """
    roles: dict[str, str] = {}
    for name in names:
        role = "wrist" if re.search("wrist|hand", name.lower()) else "scene"
        roles[name if role in roles or role in names else role] = name
    return roles


def leaves(observation: Any, prefix: str = "") -> dict[str, Array]:
    """Return every array of a nested observation, by path. A bare array is called `observation`."""
    if isinstance(observation, tuple) and observation and all(isinstance(each, str) for each in observation):
        observation = np.array(observation, object)  # how a vector environment batches text
    if isinstance(observation, (Mapping, tuple)):
        children = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
        return {path: leaf for name, child in children for path, leaf in leaves(child, f"{prefix}{name}/").items()}
    return {prefix[:-1] or "observation": observation} if hasattr(observation, "shape") else {}


def looks_like_frames(array: Array) -> bool:
    """Whether `array` is `[B, H, W, C]` or `[B, C, H, W]`."""
    return array.ndim == 4 and (array.shape[3] in _CHANNELS or array.shape[1] in _CHANNELS)


def may_be_stacked(array: Array) -> bool:
    """Whether `array` is `[B, 4, H, W]`, which is more often four grey frames than RGBA."""
    return array.ndim == 4 and array.shape[1] == 4 and array.shape[3] not in _CHANNELS


def to_frames(array: Array, upside_down: bool = False) -> Array:
    """Convert grey, RGB or RGBA pictures to uint8 `[B, H, W, 3]`, on the same device. Floats run from 0 to 1."""
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[3] not in _CHANNELS:
        array = array.swapaxes(1, 2).swapaxes(2, 3)
    if array.shape[3] != 3:
        array = array[..., _CHANNELS[array.shape[3]]]
    if _is_float(array):
        array = (array * 255.0).round().clip(0, 255)
    array = array.astype(np.uint8, copy=False) if isinstance(array, np.ndarray) else array.byte()
    return flipped(array, [1] if upside_down else [])


def to_xyzw(wxyz: Array) -> Array:
    return wxyz[..., [1, 2, 3, 0]]


def as_flags(values: np.ndarray, path: str) -> np.ndarray:
    """Return `values`, found at `path`, as booleans. Other numbers are refused: a distance would pass for success."""
    for value in values[~np.isin(values, (0, 1))]:
        raise not_a_flag(path, value.item())
    return values.astype(bool)


def not_a_flag(path: str, value: object) -> InputError:
    return InputError(
        f"sim.success names '{path}', whose values are not just 0 and 1: it holds {value!r}. Name a flag, or make "
        "the environment report True or False there."
    )


def _is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def _check_frames(source: _Source, array: Array) -> None:
    if array.ndim != 3 and not looks_like_frames(array):
        raise InputError(
            f"{source.key} names '{source.path}', whose shape is {list(array.shape[1:])}. A camera must be "
            "[H, W], [H, W, C] or [C, H, W], with 1, 3 or 4 channels."
        )
    if may_be_stacked(array) and array[:, 3].min() != array[:, 3].max():
        raise InputError(
            f"{source.key} names '{source.path}', whose shape is {list(array.shape[1:])} and whose fourth plane is "
            "not a uniform alpha. A camera is one picture: remove the frame stack, or the alpha channel."
        )
    low, high = float(array.min()), float(array.max())
    if not 0 <= low <= high <= (1.001 if _is_float(array) else 255):
        raise InputError(
            f"{source.key} names '{source.path}', whose values run from {low:g} to {high:g}. A camera must give "
            "whole numbers from 0 to 255 or floats from 0 to 1: turn off its normalisation, or name another."
        )


def _check_columns(source: _Source, array: Array, expected: int | None) -> None:
    if getattr(array.dtype, "kind", "f") not in "biuf":
        raise InputError(f"{source.key} names '{source.path}', which holds no numbers.")
    width = int(np.prod(array.shape[1:]))
    size = len(range(width)[source.columns])
    if size == 0 or any(abs(end or 0) > width for end in (source.columns.start, source.columns.stop)):
        raise InputError(f"{source.key} takes columns that '{source.path}' lacks: it has {width}, from [0:{width}].")
    if expected not in (None, size):
        raise InputError(
            f"{source.key} takes {size} numbers from '{source.path}', but it must take {expected}. "
            f"Choose them as {source.path}[START:STOP]."
        )
