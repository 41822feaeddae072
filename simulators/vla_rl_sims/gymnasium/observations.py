"""Which parts of an observation are cameras and which are state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import Array, InputError, RunError, to_numpy
from vla_rl_sims.mapping import ObservationMap, camera_roles, looks_like_frames, may_be_stacked

if TYPE_CHECKING:
    from vla_rl_sims.gymnasium.copies import Copies

RENDER = "render"
"""The path of what `render()` returns."""
_LEAST_SIDE = 8  # of a grey picture; a smaller table of bytes is more often a stack of vectors


class Observer:
    """Where `cameras` or `state` is None, it is worked out from a first observation."""

    def __init__(self, copies: Copies, cameras: Mapping[str, Any] | None, state: Mapping[str, Any] | None) -> None:
        copies.reset(dict.fromkeys(range(copies.size), 0))
        arrays = copies.observation
        if cameras is None:
            cameras = camera_roles([path for path, array in arrays.items() if _is_picture(array)])
        if state is None:
            state = {path.replace("/", "_"): path for path, array in arrays.items() if _is_vector(array)}
        self._copies, self._map = copies, ObservationMap(cameras, state)
        self._renders = RENDER in self._map.paths and RENDER not in arrays
        self._shapes = {path: tuple(arrays[path].shape[1:]) for path in self._map.paths if path in arrays}
        self.left_out = [path for path in arrays if path not in self._map.paths]
        if self._renders and not copies.renders_endings:
            raise InputError(
                "render() cannot show how an episode ended where the vector environment resets in the same step. "
                "Put the frames in the observation, or use another autoreset mode."
            )

    def sizes(self) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
        try:
            arrays = self._arrays()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"sim.cameras names render, but render() raised {error!r}. It must return an array with "
                "render_mode='rgb_array': install what it needs, write it, or name a picture in the observation."
            ) from error
        return self._map.sizes(arrays)

    def read(self, slots: Sequence[int]) -> tuple[dict[str, Array], dict[str, np.ndarray]]:
        for path, shape in self._shapes.items():
            array = self._copies.observation.get(path)
            if array is None or tuple(array.shape[1:]) != shape:
                now = "is missing" if array is None else f"has the shape {list(array.shape[1:])}"
                raise RunError(
                    f"'{path}' of the environment's observation {now}, and after a reset it had the shape "
                    f"{list(shape)}. Correct the environment: every observation must be laid out alike."
                )
        return self._map.read(self._arrays(), slots)

    def not_finite(self) -> np.ndarray:
        """`[N]`: where a vector that the policy reads holds NaN or an infinity."""
        found = np.zeros(self._copies.size, bool)
        for path, array in self._copies.observation.items():
            if path in self._shapes and _is_vector(array):
                found |= ~np.isfinite(to_numpy(array).reshape(len(found), -1)).all(axis=1)
        return found

    def _arrays(self) -> dict[str, Array]:
        if not self._renders:
            return self._copies.observation
        frames = self._copies.render()
        if len(frames) != self._copies.size or not all(isinstance(frame, np.ndarray) for frame in frames):
            raise InputError(
                "sim.cameras names render, but render() does not return an array for each environment. "
                "It must do so with render_mode='rgb_array'."
            )
        return {**self._copies.observation, RENDER: np.stack(frames)}


def text_paths(copies: Copies) -> list[str]:
    arrays = {path: array for path, array in copies.observation.items() if isinstance(array, np.ndarray)}
    return [path for path, array in arrays.items() if array.ndim == 1 and isinstance(array[0], str)]


def texts(copies: Copies, path: str) -> list[str]:
    """What each copy says at `path` of its observation."""
    if path not in (found := text_paths(copies)):
        raise InputError(
            f"sim.instruction names '{path}', but the observation's texts are: {', '.join(found) or 'none'}. "
            "Name one of them, or give the words themselves."
        )
    return [str(text) for text in copies.observation[path]]


def _is_picture(array: Array) -> bool:
    """Floats in one channel are more often depth than grey."""
    in_bytes = "uint8" in str(array.dtype)
    if array.ndim == 3:
        return in_bytes and min(array.shape[1:]) >= _LEAST_SIDE
    single = looks_like_frames(array) and not may_be_stacked(array)
    return single and (in_bytes or 3 in (array.shape[1], array.shape[3]))


def _is_vector(array: Array) -> bool:
    return array.ndim <= 2 and any(kind in str(array.dtype) for kind in ("float", "int", "bool"))
