"""The five suites: their tasks, instructions, step limits and official start states."""

import functools
import pickle
import re
import runpy
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, Task, unknown
from vla_rl_sims.libero.install import libero_folder

STEP_LIMITS = {
    "libero_spatial": 220,
    "libero_object": 280,
    "libero_goal": 300,
    "libero_10": 520,
    "libero_90": 400,
}
"""Actions per episode in the OpenVLA and openpi evaluations."""

OFFICIAL_STATES = 50

_SCENE = re.compile(r"^[A-Z_]+SCENE\d+_")


@functools.cache
def suite_tasks(suite: str) -> tuple[Task, ...]:
    """The tasks in LIBERO's own order."""
    if suite not in STEP_LIMITS:
        raise unknown("LIBERO suite", suite, STEP_LIMITS)
    # The file holds one dictionary. Importing it through its package would also import torch.
    table = runpy.run_path(str(libero_folder() / "benchmark" / "libero_suite_task_map.py"))
    return tuple(
        Task(index, name, _instruction(name), STEP_LIMITS[suite], OFFICIAL_STATES)
        for index, name in enumerate(table["libero_task_map"][suite])
    )


def _instruction(name: str) -> str:
    """Published evaluations take the words from the task's name; its BDDL file often words it otherwise."""
    return _SCENE.sub("", name).replace("_", " ")


def scene_of(suite: str, task: Task) -> str:
    """A name that is equal for tasks with the same room and objects."""
    if named := _SCENE.match(task.name):
        return named[0]
    return task.name if suite == "libero_object" else suite


def bddl_file(suite: str, task: int) -> Path:
    return libero_folder() / "bddl_files" / suite / f"{suite_tasks(suite)[task].name}.bddl"


@functools.cache
def official_states(suite: str, task: int) -> np.ndarray:
    """`[50, 1 + nq + nv]`: time, qpos and qvel."""
    return read_states(libero_folder() / "init_files" / suite / f"{suite_tasks(suite)[task].name}.pruned_init")


def read_states(path: Path) -> np.ndarray:
    """Read a NumPy array that `torch.save` wrote, without torch and without running the file's code."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as file:
            states = np.array(_ArrayUnpickler(file).load(), dtype=np.float64)
    except (OSError, KeyError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise InputError(f"{path} does not hold LIBERO start states: {error}. Reinstall hf-libero.") from error
    states.setflags(write=False)
    return states


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("_codecs", "encode"): str.encode,
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of an array")
        return allowed[module, name]
