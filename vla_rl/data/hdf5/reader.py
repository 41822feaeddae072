"""An HDF5 file as a `Source`. It is open, read-only, only while something is being read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera, EnvSpec, InputError, Observation, Task
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration, Source, corrupt
from vla_rl.data.hdf5.layout import Layout, numbered
from vla_rl.data.hdf5.libero import Libero
from vla_rl.data.hdf5.maniskill import ManiSkill
from vla_rl.data.hdf5.robomimic import Robomimic
from vla_rl.data.stored import require_action_size, turned

_FRAMES_AT_ONCE = 64  # a compressed chunk spans many frames


def open_hdf5(path: Path, data: DataConfig) -> Source:
    with _reading(path, str(path)) as file:
        layout = _detect(path, file)
        first = file[layout.episodes[0]]
        found = _pictures(first)
        if not found:
            raise InputError(f"{path} holds no camera frames. {layout.how_to_render}")
        action, cameras, notes = _meanings(path, layout, found, data)
        if action is layout.action and first["actions"].shape[1] != action.size:
            raise _unknown_actions(path, f"{first['actions'].shape[1]} numbers for {layout.controller}", found)
        require_action_size(action, first["actions"].shape[1], str(path))
        state = {field: values.shape[1] for field, values in layout.state(first["obs"]).items()}
    task = Task(0, layout.task, "", 0)
    sizes = {role: found[camera.key] for role, camera in cameras.items()}
    spec = EnvSpec(layout.simulator, layout.suite, (task,), sizes, state, action)
    read = partial(_episode, path, layout, spec, cameras, data)
    return Source(spec, [(task, partial(read, group)) for group in layout.episodes], notes)


@contextmanager
def _reading(path: Path, name: str) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise corrupt(name, error.args[0] if isinstance(error, KeyError) else error) from error


def _detect(path: Path, file: h5py.File) -> Layout:
    if numbered(file, "traj"):
        return ManiSkill(path, file)
    if isinstance(data := file.get("data"), h5py.Group) and (demos := numbered(data, "demo")):
        if "problem_info" in data.attrs or any(key in file[demos[0]] for key in ("obs/ee_states", "obs/agentview_rgb")):
            return Libero(path, file)
        return Robomimic(path, file)
    raise InputError(
        f"{path} holds no episode: LIBERO and robomimic have data/demo_0, and ManiSkill has traj_0. "
        "Convert other layouts to a LeRobot dataset."
    )


def _pictures(episode: h5py.Group) -> dict[str, tuple[int, int]]:
    """(height, width) of each RGB array under `obs/`."""
    found = {}

    def visit(key: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and item.dtype == np.uint8 and item.ndim == 4 and item.shape[3] == 3:
            found[key] = item.shape[1:3]

    if isinstance(episode.get("obs"), h5py.Group):
        episode["obs"].visititems(visit)
    return found


def _meanings(
    path: Path, layout: Layout, found: Mapping[str, object], data: DataConfig
) -> tuple[ActionSpec, Mapping[str, Camera], tuple[str, ...]]:
    """The layout's own, unless `data.conventions` is about this file: in a list, it may be about another."""
    notes = layout.notes
    if (conventions := data.load_conventions()) is not None:
        missing = [camera.key for camera in conventions.cameras.values() if camera.key not in found]
        if not missing:
            return conventions.action, conventions.cameras, notes
        if len(missing) < len(conventions.cameras):
            raise InputError(f"{path} has no camera {missing[0]}, only {', '.join(found)}. Correct data.conventions.")
        notes += (f"data.conventions is not used for {layout.suite}: it names none of {', '.join(found)}.",)
    if layout.action is None:
        raise _unknown_actions(path, layout.controller, found)
    cameras = {role: camera for role, camera in layout.cameras.items() if camera.key in found}
    unused = ", ".join(key for key in found if key not in {camera.key for camera in cameras.values()})
    if not cameras:
        raise InputError(
            f"The roles of the cameras in {path} ({unused}) are unknown. Give them in data.conventions=FILE."
        )
    if unused:
        notes += (f"{unused} of {layout.suite} is left out. To use it, give it a role in data.conventions=FILE.",)
    return layout.action, cameras, notes


def _unknown_actions(path: Path, controller: str, found: Mapping[str, object]) -> InputError:
    return InputError(
        f"What the actions of {path} mean is unknown ({controller}). Describe them, and the cameras "
        f"({', '.join(found)}), in data.conventions=FILE. See docs/demonstrations.md."
    )


def _episode(
    path: Path, layout: Layout, spec: EnvSpec, cameras: Mapping[str, Camera], data: DataConfig, group: str
) -> Demonstration:
    name = f"{group.rpartition('/')[2]} of {path}"
    with _reading(path, name) as file:
        episode = file[group]
        obs, actions = episode["obs"], episode["actions"][()].astype(np.float32)
        rows, state = len(actions) + layout.extra_observations, layout.state(obs)
        shapes = {field: values.shape for field, values in state.items()}
        shapes |= {camera.key: obs[camera.key].shape for camera in cameras.values() if camera.key in obs}
        expected: dict[str, tuple[int, ...]] = {field: (rows, size) for field, size in spec.state.items()}
        expected |= {camera.key: (rows, *spec.cameras[role], 3) for role, camera in cameras.items()}
        for key, shape in expected.items():
            if shapes.get(key) != shape:
                has = f"has shape {list(shapes[key])}" if key in shapes else "is missing"
                raise corrupt(name, f"{key} {has}, and its {len(actions)} actions call for {list(shape)}")
        instruction, success = layout.instruction(episode) or data.instruction_of(layout.task), layout.success(episode)
    if not instruction:
        raise InputError(
            f"{path} does not say what the robot was told to do in {layout.task}. Give data.instruction=TEXT."
        )
    actions = actions[layout.late :]
    length = len(actions)
    return Demonstration(
        name,
        Observation({}, {field: state[field][:length] for field in spec.state}, (instruction,) * length),
        actions,
        {role: partial(_frames, path, group, camera, name) for role, camera in cameras.items()},
        success,
    )


def _frames(path: Path, group: str, camera: Camera, name: str, times: range) -> Iterator[np.ndarray]:
    for start in times[::_FRAMES_AT_ONCE]:
        with _reading(path, name) as file:
            block = file[group]["obs"][camera.key][start : min(start + _FRAMES_AT_ONCE, times.stop)]
        yield from (turned(frame.copy(), camera) for frame in block)  # a view would keep the whole block
