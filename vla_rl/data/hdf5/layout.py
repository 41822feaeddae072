"""What differs between the HDF5 formats. Each has a group per episode, holding `actions` and `obs`."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera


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
    notes: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, path: Path, file: h5py.File) -> None: ...

    @abstractmethod
    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        """Our fields, for all the rows."""

    @abstractmethod
    def success(self, episode: h5py.Group) -> bool | None: ...

    def instruction(self, episode: h5py.Group) -> str | None:
        return None


def numbered(group: h5py.Group, prefix: str) -> list[str]:
    """The members `PREFIX_0`, `PREFIX_1`, ... by number, with gaps or without. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(rf"{prefix}_\d+", name)]
    return [group[name].name for name in sorted(names, key=lambda name: int(name.rpartition("_")[2]))]


def json_attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    return json.loads(group.attrs.get(name, "{}")) or {}


def present(obs: h5py.Group, keys: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The arrays that exist, by our name for them."""
    return {field: obs[key][()] for field, key in keys.items() if key in obs}
