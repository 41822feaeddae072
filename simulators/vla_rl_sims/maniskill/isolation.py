"""Keeps a ManiSkill task from changing what it should not: the trainer's random numbers, and the other sub-scenes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vla_rl.contracts import InputError


class IsolatedGenerators:
    """Within `with`, torch's global generators of the CPU and of `device` hold the simulator's own state."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])
        self._saved_states = [torch.Generator(each.device).manual_seed(0).get_state() for each in self._generators]

    def seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for place, generator in enumerate(self._generators):
            state = generator.get_state()
            generator.set_state(self._saved_states[place])
            self._saved_states[place] = state


@contextlib.contextmanager
def changing_only(task: Any, slots: list[int], size: int) -> Iterator[None]:
    """Let the task's code change only the rows `slots` of its attributes that have `size` rows.

    Tasks write `self.goal = torch.rand(len(env_idx), 3)`. When only some sub-scenes are initialised, the new rows would
    otherwise broadcast over the whole batch.
    """
    before = _snapshot(vars(task))
    yield
    if len(slots) < size:
        _merged("self", before, vars(task), slots, size)


def _snapshot(value: Any) -> Any:
    return {key: _snapshot(part) for key, part in value.items()} if type(value) is dict else value


def _merged(name: str, old: Any, new: Any, slots: list[int], size: int) -> Any:
    """Return `old` with the rows `slots` taken from `new`, recursing into containers. `name` is for errors."""
    if new is old or type(new) is not type(old):
        return new
    if type(new) is dict:
        for key in old.keys() & new.keys():
            part = f"self.{key}" if name == "self" else f"{name}[{key!r}]"
            new[key] = _merged(part, old[key], new[key], slots, size)
    elif hasattr(new, "raw_pose"):  # ManiSkill's `Pose`, which is batched
        return type(new)(_merged(f"{name}.raw_pose", old.raw_pose, new.raw_pose, slots, size))
    elif isinstance(new, (torch.Tensor, np.ndarray)) and old.shape[:1] == (size,):
        return _merged_array(name, old, new, slots)
    elif type(new) in (list, tuple) and len(old) == len(new):
        for index, (was, now) in enumerate(zip(old, new, strict=True)):
            if (part := _merged(f"{name}[{index}]", was, now, slots, size)) is not now:
                new = type(new)([*new[:index], part, *new[index + 1 :]])
    elif type(new) in (list, tuple) and (len(old), len(new)) == (size, len(slots)):
        given = dict(zip(slots, new, strict=True))
        return type(new)(given.get(slot, each) for slot, each in enumerate(old))
    return new


def _merged_array(name: str, old: Any, new: Any, slots: list[int]) -> Any:
    if new.shape == old.shape:  # assigned for every sub-scene, though the others are in mid-episode
        new = new[slots]
    elif new.shape != (len(slots), *old.shape[1:]):
        raise InputError(
            f"The task's _initialize_episode changed the shape of {name} from {list(old.shape)} to {list(new.shape)} "
            f"while it reset {len(slots)} of {len(old)} slots. Keep one row for each slot, and write "
            f"`{name}[env_idx] = ...`, or set sim.device=cpu."
        )
    if isinstance(new, np.ndarray):
        whole = old.astype(np.result_type(old, new))
        whole[slots] = new
        return whole
    tensor = old.to(new.device, torch.result_type(old, new), copy=True)
    tensor[slots] = new.to(tensor.dtype)
    return tensor
