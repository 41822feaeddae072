"""What differs between the HDF5 formats. Each has a group per episode, holding `actions` and `obs`."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera
from vla_rl.data.demonstration import Unusable

_SAMPLED = 3  # episodes


class Layout(ABC):
    """The facts of one file. It keeps no HDF5 object, since those die with the open file."""

    simulator: str
    suite: str
    task: str
    episodes: list[str]  # the groups' names, in order
    action: ActionSpec | None  # None: the file does not say, or names a controller that is not known here
    controller: str  # for people
    cameras: Mapping[str, Camera]  # the usual ones by role; a key is a path under `obs/`
    how_to_render: str  # for a file that has no pictures
    extra_observations: int = 0  # beyond one for each action
    late: bool = False  # whether row t of `obs` was taken after `actions[t]`
    keys: Mapping[str, str] | None = None  # under `obs/` by field, where a file may hold others that a policy needs
    rate_hz: float | None = None  # if the file states it
    lost: tuple[Unusable, ...] = ()
    notes: tuple[str, ...] = ()
    action_notes: tuple[str, ...] = ()  # what `action` assumes

    @abstractmethod
    def __init__(self, path: Path, file: h5py.File) -> None: ...

    @abstractmethod
    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        """Our fields, for all the rows."""

    @abstractmethod
    def success(self, episode: h5py.Group) -> bool | None: ...

    def instruction(self, episode: h5py.Group) -> str | None:
        return None

    def sample(self, file: h5py.File) -> h5py.Group:
        """The fullest of the first episodes, since one may be empty or lack something."""
        first = [file[name] for name in self.episodes[:_SAMPLED]]
        return max(first, key=lambda episode: sum(bool(each.size) for each in arrays(episode).values()))


def arrays(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """By path, in the order in which they were written if the file keeps that."""
    found: dict[str, h5py.Dataset] = {}
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            found |= {f"{name}/{key}": each for key, each in arrays(item).items()}
        elif isinstance(item, h5py.Dataset) and item.ndim:
            found[name] = item
    return found


def pictures(episode: h5py.Group) -> dict[str, tuple[int, int]]:
    """(height, width) of each array of colour frames under `obs/`. The channels may come first, and include alpha."""
    found = {}
    for key, item in arrays(episode).items():
        if key.startswith("obs/") and item.dtype == np.uint8 and item.ndim == 4:
            if item.shape[3] in (3, 4):
                found[key.removeprefix("obs/")] = item.shape[1:3]
            elif item.shape[1] == 3:
                found[key.removeprefix("obs/")] = item.shape[2:]
    return found


def numbers(episode: h5py.Group) -> dict[str, int]:
    """The size of a row of each other array, by its path under `obs/` or else under the episode."""
    found = {key: each for key, each in arrays(episode).items() if each.ndim <= 3 and each.dtype.kind in "biuf"}
    outside = {key: each for key, each in found.items() if not key.startswith(("obs/", "next_obs/"))}
    inside = {key[4:] if key[4:] not in outside else key: each for key, each in found.items() if key[:4] == "obs/"}
    return {key: math.prod(each.shape[1:]) for key, each in (inside | outside).items()}


def rows_of(episode: h5py.Group, key: str) -> np.ndarray:
    """`[T, n]` of one of the `numbers`."""
    return as_rows(episode[key] if isinstance(episode.get(key), h5py.Dataset) else episode[f"obs/{key}"])


def as_rows(array: h5py.Dataset) -> np.ndarray:
    return array[()].reshape(len(array), math.prod(array.shape[1:]))


def cameras_by_name(keys: Mapping[str, str]) -> dict[str, Camera]:
    """As a simulator gives roles: the first on a hand is `wrist`, the first other `scene`, and the rest keep names."""
    cameras: dict[str, Camera] = {}
    for name, key in keys.items():
        role = "wrist" if re.search("wrist|hand", name.lower()) else "scene"
        cameras[name if role in cameras or role in keys else role] = Camera(key)
    return cameras


def numbered(group: h5py.Group, prefix: str) -> list[str]:
    """The members `PREFIX_0`, `PREFIX_1`, ... by number, with gaps or without. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(rf"{prefix}_\d+", name)]
    return [group[name].name for name in sorted(names, key=lambda name: int(name.rpartition("_")[2]))]


def json_attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    return json.loads(group.attrs.get(name, "{}")) or {}


def present(obs: h5py.Group, keys: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The arrays that exist, by our name for them."""
    return {field: as_rows(obs[key]) for field, key in keys.items() if key in obs}
