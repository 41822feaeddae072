"""An observation as a message in our own keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, Observation

Message = Mapping[Any, Any]

_LONGEST_PROMPT = 1000
_ROUNDING = 1e-6
_LARGEST_STATE = 1e6  # far beyond any metre or radian, and far below float32's overflow


@dataclass(frozen=True)
class Inputs:
    """What a policy reads. With a `history` above 1, every array has time as a further first axis, oldest first."""

    cameras: Mapping[str, tuple[int, int]]
    state: Mapping[str, int]
    history: int = 1

    def lacking(self, message: Message) -> list[str]:
        """The keys of the arrays that `message` does not have."""
        keys = [f"images/{role}" for role in self.cameras] + [f"state/{name}" for name in self.state]
        return [key for key in keys if key not in message]

    def write(self, observation: Observation, row: int) -> dict[str, Any]:
        """The message for one row of an observation on the host."""
        moments = (*observation.earlier, observation)
        arrays = {f"images/{role}": [each.images[role][row] for each in moments] for role in self.cameras}
        arrays.update({f"state/{name}": [each.state[name][row] for each in moments] for name in self.state})
        message = {key: np.stack(parts) if self.history > 1 else parts[-1] for key, parts in arrays.items()}
        return {**message, "prompt": observation.instructions[row]}

    def read(self, message: Message, fit: Callable[[str, np.ndarray], np.ndarray] | None = None) -> Observation:
        """A batch of one. `fit` is given each camera's role and frames. Keys that are not needed are ignored."""
        images = {role: self._frames(message, role) for role in self.cameras}
        state = {name: self._field(message, name) for name in self.state}
        if fit is not None:
            images = {role: fit(role, frames) for role, frames in images.items()}
        whole = Observation(images, state, (_prompt(message),) * self.history)
        *earlier, present = (whole.take([time]) for time in range(self.history))
        return replace(present, earlier=tuple(earlier))

    def array(self, message: Message, key: str, axes: int) -> np.ndarray:
        """The numbers of `key` as they were sent, where one moment has so many `axes`."""
        array = _numbers(message, key)
        if self.history > 1 and (array.ndim != axes + 1 or len(array) != self.history):
            raise InputError(
                f"{key} has the shape {list(array.shape)}, and lacks the history axis. The policy sees the last "
                f"{self.history} observations, so stack {self.history} along a new first axis, oldest first."
            )
        return array

    def _frames(self, message: Message, role: str) -> np.ndarray:
        """`[history, H, W, 3]`."""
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
        """`[history, size]`."""
        key, wanted = f"state/{name}", self._sent_shape(self.state[name])
        values = self.array(message, key, 1)
        if list(values.shape) != wanted:
            raise InputError(f"{key} has the shape {list(values.shape)}, and must have {wanted}.")
        values = values.astype(np.float64).reshape(self.history, -1)
        if not (np.abs(values) < _LARGEST_STATE).all():
            raise InputError(f"{key} is not finite, or is beyond ±{_LARGEST_STATE:g}.")
        if name != "eef_quat":
            return values
        norm = np.linalg.norm(values, axis=1, keepdims=True)
        if (error := np.abs(norm - 1).max()) > 0.05:
            raise InputError(f"{key} must be a unit quaternion, in the order xyzw.")
        return values / norm if error > _ROUNDING else values

    def _sent_shape(self, *shape: int) -> list[int]:
        return [self.history, *shape] if self.history > 1 else list(shape)


def read_flag(message: Message, key: str) -> bool:
    if not isinstance(value := message.get(key, False), int):
        raise InputError(f"The key '{key}' must hold true or false.")
    return bool(value)


def _numbers(message: Message, key: str) -> np.ndarray:
    """A lone number is a vector of one."""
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
