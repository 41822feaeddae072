"""A task's own values for each sub-scene, when only some sub-scenes are initialised.

Tasks write `self.goal = torch.rand(len(env_idx), 3)`. Left so, that one row would broadcast over the whole batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vla_rl.contracts import InputError


@contextlib.contextmanager
def changing_only(task: Any, slots: list[int], size: int) -> Iterator[None]:
    """An attribute with `size` rows that is assigned within takes new rows for `slots`, and keeps the others."""
    before = _noted(vars(task))
    yield
    if len(slots) < size:
        _merged("self", before, vars(task), slots, size)


def _noted(value: Any) -> Any:
    return {key: _noted(part) for key, part in value.items()} if type(value) is dict else value


def _merged(name: str, old: Any, new: Any, slots: list[int], size: int) -> Any:
    if new is old or type(new) is not type(old):
        return new
    if type(new) is dict:
        for key in old.keys() & new.keys():
            part = f"self.{key}" if name == "self" else f"{name}[{key!r}]"
            new[key] = _merged(part, old[key], new[key], slots, size)
    elif type(new).__name__ == "Pose" and hasattr(new, "raw_pose"):  # ManiSkill's, which is batched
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
