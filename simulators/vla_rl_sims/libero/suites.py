"""LIBERO's five suites: their tasks, evaluation protocols and start states."""

import functools
import pickle
import re
import runpy
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import SPLITS, Episode, InputError, Task, unknown
from vla_rl_sims.libero.assets import libero_folder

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

SETTLING_ACTION = np.array([0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0])

_ARM = slice(1, 8)  # in a state of time, qpos and qvel
_ARM_NOISE_RAD = 0.02  # the spread of each joint in the official states


@dataclass(frozen=True)
class Protocol:
    owner: str  # a possessive for messages, such as "LeRobot's"
    step_limits: Mapping[str, int]  # actions per episode, by suite
    settling_steps: int = 10


PROTOCOLS = {
    "standard": Protocol("the standard", STEP_LIMITS),
    "lerobot": Protocol("LeRobot's", {**STEP_LIMITS, "libero_spatial": 280}),
    # RLinf sets a limit in each recipe. These are π0's; libero_90 has none, and keeps its environment's default.
    "rlinf": Protocol(
        "RLinf's",
        {"libero_spatial": 240, "libero_object": 240, "libero_goal": 320, "libero_10": 480, "libero_90": 512},
        settling_steps=15,
    ),
}


@dataclass(frozen=True)
class StartState:
    """How an episode starts. LIBERO samples a layout from `seed`, and `official` replaces all but its fixtures."""

    seed: tuple[int, int]  # 64 bits, in the 32-bit words that NumPy's global generator takes
    official: np.ndarray | None

    @classmethod
    def of(cls, episode: Episode, train_on_test_states: bool = False) -> "StartState":
        if episode.split not in SPLITS:
            raise unknown("split", episode.split, SPLITS)
        if episode.split == "train" and train_on_test_states:
            episode = Episode(episode.suite, episode.task, "test", episode.index % OFFICIAL_STATES)
        seed = divmod(episode.start_seed, 2**32)
        if episode.split != "test":
            return cls(seed, None)
        if not 0 <= episode.index < OFFICIAL_STATES:
            raise InputError(
                f"Test episode {episode.index} was asked for, but a LIBERO task has {OFFICIAL_STATES} "
                f"official start states. Set eval.episodes to at most {OFFICIAL_STATES}."
            )
        return cls(seed, official_states(episode.suite, episode.task)[episode.index])

    def state(self, sampled: np.ndarray) -> np.ndarray:
        """Return the state to load, given the one that LIBERO `sampled` from `seed`."""
        if self.official is not None:
            return self.official
        state = sampled.copy()
        state[_ARM] += np.random.default_rng(self.seed).normal(0.0, _ARM_NOISE_RAD, state[_ARM].shape)
        return state


@functools.cache
def suite_tasks(suite: str) -> tuple[Task, ...]:
    """Return the tasks of `suite` in LIBERO's own order."""
    if suite not in STEP_LIMITS:
        raise unknown("LIBERO suite", suite, STEP_LIMITS)
    # The file holds one dictionary. Importing it through its package would also import torch.
    table = runpy.run_path(str(libero_folder() / "benchmark" / "libero_suite_task_map.py"))
    return tuple(
        Task(index, name, _instruction(name), STEP_LIMITS[suite], OFFICIAL_STATES)
        for index, name in enumerate(table["libero_task_map"][suite])
    )


def _instruction(name: str) -> str:
    """Take the instruction from the task's name, as published evaluations do. Its BDDL file often differs."""
    return _SCENE.sub("", name).replace("_", " ")


def scene_of(suite: str, task: Task) -> str:
    """Return a name that is equal for tasks with the same room and objects."""
    if named := _SCENE.match(task.name):
        return named[0]
    return task.name if suite == "libero_object" else suite


def bddl_file(suite: str, task: int) -> Path:
    return libero_folder() / "bddl_files" / suite / f"{suite_tasks(suite)[task].name}.bddl"


@functools.cache
def official_states(suite: str, task: int) -> np.ndarray:
    """Return the task's test states `[50, 1 + nq + nv]`: time, qpos and qvel."""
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
