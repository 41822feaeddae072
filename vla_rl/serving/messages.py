"""The messages of a policy server, in openpi's encoding: msgpack maps, with nothing unpickled."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from vla_rl.contracts import AXIS_ANGLE, EnvSpec, InputError, Observation
from vla_rl.policy import Agent, Model, Overlap

PROTOCOL = 1
"""The version of our additions to openpi's protocol: the metadata's `vla_rl` entry, and the keys of a message."""

_PLAIN_TYPE = re.compile(r"[<>|=][biufSU]\d+")
_MOST_ITEMS = 4096  # of a list or a map: decoded, they take far more memory than on the wire
Size = tuple[int, int]  # height, width
Message = Mapping[Any, Any]
_LONGEST_PROMPT = 1000
_ROUNDING = 1e-6  # a quaternion's norm may be this far from 1 without being normalised
_LARGEST_VALUE = 1e6  # far beyond any metre or radian, and far below float32's overflow
_ACTIONS, _EXECUTED = "overlap/actions", "overlap/executed"


@dataclass(frozen=True)
class Inputs:
    """The cameras and state fields that a policy reads, with their sizes, and their form in a message.

    With a `history` above 1, every array has time as a further first axis, oldest first.
    """

    cameras: Mapping[str, tuple[int, int]]
    state: Mapping[str, int]
    history: int = 1

    @classmethod
    def of(cls, agent: Agent, spec: EnvSpec) -> Inputs:
        """Return what `agent`, or any policy beneath it, reads of the environment `spec`."""
        read = [each.conventions for each in agent.modules() if isinstance(each, Model)]
        cameras = {role: spec.cameras[role] for each in read for role in each.cameras}
        fields = ("eef_quat" if name == AXIS_ANGLE else name for each in read for name in each.state)
        return cls(cameras, {name: spec.state[name] for name in fields}, agent.history)

    def lacking(self, message: Message) -> list[str]:
        """Return the keys of the arrays that `message` does not have."""
        keys = [f"images/{role}" for role in self.cameras] + [f"state/{name}" for name in self.state]
        return [key for key in keys if key not in message]

    def write(self, observation: Observation, row: int) -> dict[str, Any]:
        """Return the message for one row of an observation on the host."""
        moments = (*observation.earlier, observation)
        arrays = {f"images/{role}": [each.images[role][row] for each in moments] for role in self.cameras}
        arrays.update({f"state/{name}": [each.state[name][row] for each in moments] for name in self.state})
        message = {key: np.stack(parts) if self.history > 1 else parts[-1] for key, parts in arrays.items()}
        return {**message, "prompt": observation.instructions[row]}

    def read(
        self, message: Message, fit: Callable[[str, np.ndarray], np.ndarray] | None = None, state_as_sent: bool = False
    ) -> Observation:
        """Check `message` and return it as a batch of one. Keys that are not needed are ignored.

        `fit` may resize each role's frames. The state becomes float64 with unit quaternions, unless `state_as_sent`.
        """
        images = {role: self._frames(message, role) for role in self.cameras}
        state = {name: self._field(message, name) for name in self.state}
        if state_as_sent:
            state = {name: _numbers(message, f"state/{name}").reshape(self.history, -1).copy() for name in state}
        if fit is not None:
            images = {role: fit(role, frames) for role, frames in images.items()}
        whole = Observation(images, state, (_prompt(message),) * self.history)
        *earlier, present = (whole.take([time]) for time in range(self.history))
        return replace(present, earlier=tuple(earlier))

    def array(self, message: Message, key: str, axes: int) -> np.ndarray:
        """Return the numbers of `key` as they were sent. `axes` is their number without the history axis."""
        array = _numbers(message, key)
        if self.history > 1 and (array.ndim != axes + 1 or len(array) != self.history):
            raise InputError(
                f"{key} has the shape {list(array.shape)}, and lacks the history axis. The policy sees the last "
                f"{self.history} observations, so stack {self.history} along a new first axis, oldest first."
            )
        return array

    def _frames(self, message: Message, role: str) -> np.ndarray:
        """Return uint8 `[history, H, W, 3]`."""
        key, wanted = f"images/{role}", self._sent_shape(*self.cameras[role], 3)
        frames = self.array(message, key, 3)
        if frames.ndim != len(wanted) or frames.shape[-1] != 3 or not frames.size:
            raise InputError(
                f"{key} has the shape {list(frames.shape)}, and must have {wanted}, or another height and width."
            )
        if frames.dtype != np.uint8:
            raise InputError(f"{key} is {frames.dtype}, and must be uint8 RGB.")
        return frames.reshape(self.history, *frames.shape[-3:])

    def _field(self, message: Message, name: str) -> np.ndarray:
        """Return float64 `[history, size]`."""
        key, wanted = f"state/{name}", self._sent_shape(self.state[name])
        values = self.array(message, key, 1)
        if list(values.shape) != wanted:
            raise InputError(f"{key} has the shape {list(values.shape)}, and must have {wanted}.")
        values = values.astype(np.float64).reshape(self.history, -1)
        if not (np.abs(values) < _LARGEST_VALUE).all():
            raise InputError(f"{key} is not finite, or is beyond ±{_LARGEST_VALUE:g}.")
        if name != "eef_quat":
            return values
        norm = np.linalg.norm(values, axis=1, keepdims=True)
        if (error := np.abs(norm - 1).max()) > 0.05:
            raise InputError(f"{key} must be a unit quaternion, in the order xyzw.")
        return values / norm if error > _ROUNDING else values

    def _sent_shape(self, *shape: int) -> list[int]:
        return [self.history, *shape] if self.history > 1 else list(shape)


def encode(message: Mapping[str, Any]) -> bytes:
    return msgpack.packb(message, default=_from_numpy)


def decode(data: bytes | str) -> dict[Any, Any]:
    if isinstance(data, str):
        raise InputError("The message is text, and must be a binary msgpack map.")
    budget = _Budget()
    try:
        message = msgpack.unpackb(
            data,
            object_hook=lambda values: _to_numpy(budget.spend(values)),
            list_hook=budget.spend,
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
        )
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(f"The message is not msgpack as openpi's client writes it: {error!r:.200}") from error
    if not isinstance(message, dict):
        raise InputError(f"The message holds a {type(message).__name__}, and must hold a map.")
    return message


def read_flag(message: Message, key: str) -> bool:
    if not isinstance(value := message.get(key, False), int):
        raise InputError(f"The key '{key}' must hold true or false.")
    return bool(value)


def write_overlap(overlap: Overlap | None) -> dict[str, Any]:
    return {} if overlap is None else {_ACTIONS: overlap.actions, _EXECUTED: overlap.executed}


def read_overlap(message: Mapping[Any, Any], agent: Agent) -> Overlap | None:
    if _ACTIONS not in message and _EXECUTED not in message:
        return None
    if not agent.takes_overlaps:
        raise InputError(f"Only a flow policy with two or more denoising steps takes an overlap. Leave {_ACTIONS} out.")
    actions, executed, size = message.get(_ACTIONS), message.get(_EXECUTED), agent.conventions.action.size
    if not (isinstance(actions, np.ndarray) and actions.dtype.kind in "iuf"):
        raise InputError(f"{_ACTIONS} must be an array of numbers.")
    if actions.shape[1:] != (size,):
        raise InputError(f"{_ACTIONS} has the shape {list(actions.shape)}, and must have [N, {size}].")
    if not (np.abs(actions.astype(np.float64)) < _LARGEST_VALUE).all():
        raise InputError(f"{_ACTIONS} is not finite, or is beyond ±{_LARGEST_VALUE:g}.")
    if not isinstance(executed, int) or not 0 <= executed <= len(actions):
        raise InputError(f"{_EXECUTED} must be a whole number from 0 to {len(actions)}, the length of {_ACTIONS}.")
    return Overlap(actions.astype(np.float32), executed)


def without_bars(frames: np.ndarray, camera: Size) -> np.ndarray:
    """Return `[T, H, W, 3]` without the black bars that openpi's `resize_with_pad` puts around `camera`'s shape."""
    rows, columns = _place(camera, frames.shape[1:3])
    bars = np.ones(frames.shape[1:3], bool)
    # A pixel of slack, since the client rounds down from its own camera's size.
    bars[max(rows.start - 1, 0) : rows.stop + 1, max(columns.start - 1, 0) : columns.stop + 1] = False
    return frames[:, rows, columns] if bars.any() and not frames[:, bars].any() else frames


def resized(frames: np.ndarray, camera: Size) -> np.ndarray:
    """Return `[T, H, W, 3]` at the camera's size. Another aspect ratio gets black bars, as in openpi."""
    size = frames.shape[1:3]
    if size == camera:
        return frames
    rows, columns = _place(camera if same_shape(size, camera) else size, camera)
    fitted = np.zeros((len(frames), *camera, 3), np.uint8)
    for frame, inner in zip(frames, fitted[:, rows, columns], strict=True):
        inner[:] = Image.fromarray(frame).resize(inner.shape[1::-1], Image.Resampling.BILINEAR)
    return fitted


def same_shape(first: Size, second: Size) -> bool:
    """Return whether two sizes have the same aspect ratio, but for rounding."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


class _Budget:
    """Limits the entries of all the lists and maps in one message."""

    def __init__(self) -> None:
        self._left = 4 * _MOST_ITEMS

    def spend(self, items: Any) -> Any:
        self._left -= len(items) + 1
        if self._left < 0:
            raise ValueError("it has too many entries; send pictures as arrays, not as lists")
        return items


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or not _PLAIN_TYPE.fullmatch(value.dtype.str):
        raise TypeError(f"A {type(value).__name__} of that kind cannot be sent.")
    return {b"__ndarray__": True, b"dtype": value.dtype.str, b"shape": value.shape, b"data": value.tobytes()}


def _to_numpy(values: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in values:
        return values[b"data"]
    if b"__ndarray__" not in values:
        return values
    if not _PLAIN_TYPE.fullmatch(values[b"dtype"]):
        raise ValueError(f"an array has the type {values[b'dtype']}, and only numbers and text are read")
    return np.frombuffer(values[b"data"], values[b"dtype"]).reshape(values[b"shape"])


def _place(picture: Size, frame: Size) -> tuple[slice, slice]:
    """Return the rows and columns that `picture` covers when it is scaled to fit the middle of `frame`."""
    height = max(min(frame[0], picture[0] * frame[1] // picture[1]), 1)
    width = max(min(frame[1], picture[1] * frame[0] // picture[0]), 1)
    top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
    return slice(top, top + height), slice(left, left + width)


def _numbers(message: Message, key: str) -> np.ndarray:
    """Return the entry `key` as an array. A lone number becomes a vector of one."""
    if key not in message:
        raise InputError(f"The message lacks the key '{key}'. It has: {', '.join(map(str, message)):.300}.")
    value = message[key]
    rows = value if isinstance(value, list) else [value]
    entries = [each for row in rows for each in (row if isinstance(row, list) else [row])]
    if all(isinstance(each, (int, float)) for each in entries):
        with suppress(ValueError):  # rows of unequal length
            return np.array(rows, np.float64)
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "iuf"):
        raise InputError(f"{key} must be an array of numbers.")
    return np.atleast_1d(value)


def _prompt(message: Message) -> str:
    prompt = message.get("prompt")
    if isinstance(prompt, np.ndarray) and prompt.size == 1:
        prompt = prompt.item()
    if isinstance(prompt, bytes):
        prompt = prompt.decode(errors="replace")
    if not isinstance(prompt, str) or not prompt.strip() or len(prompt) > _LONGEST_PROMPT:
        raise InputError(f"The key 'prompt' must hold the instruction, as text of 1 to {_LONGEST_PROMPT} characters.")
    return prompt
