"""Demonstrations on disk: a JSON index, and one safetensors file per episode."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.contracts import ActionSpec, EnvSpec, Episode, InputError, Observation, Task
from vla_rl.storage import damaged, read_json, read_tensors, write_json, write_tensors

INDEX = "demonstrations.json"


@dataclass(frozen=True)
class Demonstration:
    """`actions[t]` `[T, D]` was taken after seeing row t of `observation`."""

    episode: Episode
    observation: Observation
    actions: np.ndarray


def write_demonstrations(folder: Path, spec: EnvSpec, demonstrations: Sequence[Demonstration]) -> None:
    """The index comes last, so a folder that has one is whole."""
    for number, each in enumerate(demonstrations):
        arrays = {
            "actions": each.actions,
            **{f"images/{role}": frames for role, frames in each.observation.images.items()},
            **{f"state/{name}": values for name, values in each.observation.state.items()},
        }
        write_tensors(_file(folder, number), {name: torch.from_numpy(array) for name, array in arrays.items()})
    write_json(folder / INDEX, {"spec": asdict(spec), "episodes": [asdict(each.episode) for each in demonstrations]})


def read_demonstrations(folder: Path, per_task: int | None = None) -> tuple[EnvSpec, list[Demonstration]]:
    """The environment they were recorded in, and the first `per_task` episodes of each task."""
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} holds no {INDEX}. Give data.path= a folder that `vla-rl collect` wrote.")
    index = read_json(folder / INDEX, "spec", "episodes")
    try:
        spec = _parse_spec(index["spec"])
        episodes = [Episode(**episode) for episode in index["episodes"]]
    except (KeyError, TypeError) as error:
        raise damaged(folder / INDEX, error) from error
    chosen = []
    for task in spec.tasks:
        numbers = [number for number, episode in enumerate(episodes) if episode.task == task.index]
        if len(numbers) < (per_task or 0):
            raise InputError(
                f"{folder} has {len(numbers)} episodes of '{task.name}'. Lower data.episodes_per_task={per_task}."
            )
        chosen += [_read_episode(_file(folder, number), episodes[number], spec) for number in numbers[:per_task]]
    if not chosen:
        raise damaged(folder / INDEX, "it lists no episode")
    return spec, chosen


def _parse_spec(values: dict[str, Any]) -> EnvSpec:
    parsed: dict[str, Any] = {
        "tasks": tuple(Task(**task) for task in values["tasks"]),
        "cameras": {role: tuple(size) for role, size in values["cameras"].items()},
        "action": ActionSpec(**values["action"]),
        "caveats": tuple(values["caveats"]),
    }
    return EnvSpec(**(values | parsed))


def _read_episode(path: Path, episode: Episode, spec: EnvSpec) -> Demonstration:
    arrays = {name: tensor.numpy() for name, tensor in read_tensors(path).items()}
    length = len(arrays.get("actions", ()))
    expected = {
        "actions": (length, spec.action.size),
        **{f"images/{role}": (length, *size, 3) for role, size in spec.cameras.items()},
        **{f"state/{name}": (length, size) for name, size in spec.state.items()},
    }
    for name, shape in expected.items():
        if not length or name not in arrays or arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise damaged(path, f"{name} should be finite, with shape {list(shape)}")
    observation = Observation(
        {role: arrays[f"images/{role}"] for role in spec.cameras},
        {name: arrays[f"state/{name}"] for name in spec.state},
        (spec.task(episode.task).instruction,) * length,
    )
    return Demonstration(episode, observation, arrays["actions"])


def _file(folder: Path, number: int) -> Path:
    return folder / f"episode_{number:06d}.safetensors"
