"""Reading an HDF5 file of demonstrations. The file is open, read-only, only while something is being read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import (
    AXIS_ANGLE,
    OF_TRAINING,
    ActionSpec,
    Camera,
    Conventions,
    EnvSpec,
    InputError,
    Observation,
    Task,
    unknown,
)
from vla_rl.data.columns import (
    NO_OUTCOME,
    Columns,
    named_columns,
    observed_state,
    read_columns,
    require_action_size,
    resolve_rate,
    split_state_vector,
    success_from_flags,
    whole_column,
    width,
)
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import DatasetIndex, Demonstration, UnusableData, corrupt, flip_frames
from vla_rl.data.files import require_contents
from vla_rl.data.hdf5.layouts import (
    IsaacLab,
    Layout,
    Libero,
    ManiSkill,
    Robomimic,
    array_widths,
    arrays,
    image_sizes,
    is_isaac,
    numbered,
    rows_of,
)

_FRAMES_AT_ONCE = 64  # a compressed chunk spans many frames


@dataclass(frozen=True)
class _Selection:
    """Which arrays of a file are read. `columns` has the `action`, and whatever else the layout does not give."""

    action: ActionSpec
    cameras: Mapping[str, Camera]
    columns: Mapping[str, Columns]
    branch: str = Conventions.axis_angle  # of stored rotation vectors


def open_hdf5(path: Path, data: DataConfig) -> DatasetIndex:
    """Detect the file's layout, and list its episodes without reading them."""
    with _reading(require_contents(path), str(path)) as file:
        layout = _detect(path, file)
        sample, notes = layout.sample(file), list(layout.notes)
        found, widths = image_sizes(sample), array_widths(sample)
        conventions = _applicable_conventions(path, layout, found, data, notes)
        if not (found or _own_state(layout, sample) or (conventions and conventions.columns)):
            raise _no_observations_error(path, layout, widths)
        if conventions is None:
            selection = _select_by_layout(path, layout, found, widths, notes)
        else:
            selection = _select_by_conventions(path, layout, sample, conventions, data, notes)
        state = {field: values.shape[1] for field, values in _state(layout, selection, sample, str(path)).items()}
        notes += _unread_notes(path, layout, sample, selection)
        episodes, masked = _in_split(path, file, layout, data.split, notes), "mask" in file
    task = Task(0, layout.task, "", 0)
    sizes = {role: found[camera.key] for role, camera in selection.cameras.items()}
    spec = EnvSpec(layout.simulator, layout.suite, (task,), sizes, state, selection.action)
    if conventions is not None:
        spec = replace(spec, **{name: getattr(conventions, name) for name in OF_TRAINING})
    read = partial(_episode, path, layout, spec, selection, data)

    given = data.load_conventions()
    used = ["split"] if masked else []
    if given and (conventions or not given.action.differences(selection.action)):
        used.append("conventions")
        if "state" in given.columns:
            used.append("state_sizes")
    stored = conventions and replace(conventions, columns={})
    return DatasetIndex(
        spec, [(task, partial(read, each)) for each in episodes], tuple(notes), stored, layout.lost, used
    )


@contextmanager
def _reading(path: Path, name: str) -> Iterator[h5py.File]:
    """Open the file, and report any error in reading it as damage to `name`."""
    try:
        with h5py.File(path, "r") as file:
            yield file
    except BlockingIOError as error:
        raise InputError(f"{path} is locked by a program that is writing it. Wait until that ends.") from error
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise corrupt(name, error.args[0] if isinstance(error, KeyError) else error) from error


def _detect(path: Path, file: h5py.File) -> Layout:
    if numbered(file, "traj"):
        return ManiSkill(path, file)
    if isinstance(data := file.get("data"), h5py.Group) and (demos := numbered(data, "demo")):
        if "problem_info" in data.attrs or any(key in file[demos[0]] for key in ("obs/ee_states", "obs/agentview_rgb")):
            return Libero(path, file)
        return IsaacLab(path, file) if is_isaac(data, file[demos[0]]) else Robomimic(path, file)
    raise UnusableData(
        f"{path} holds no episode: LIBERO, robomimic and Isaac Lab have data/demo_0, and ManiSkill has traj_0",
        "Convert other layouts to a LeRobot dataset.",
    )


def _applicable_conventions(
    path: Path, layout: Layout, found: Mapping[str, object], data: DataConfig, notes: list[str]
) -> Conventions | None:
    """Return `data.conventions` if they describe this file. In a list of paths, they may describe another."""
    if (conventions := data.load_conventions()) is None:
        return None
    missing = [camera.key for camera in conventions.cameras.values() if camera.key not in found]
    if not missing:
        return conventions
    fits = layout.action is not None and (len(data.paths) > 1 or not layout.action.differences(conventions.action))
    if len(missing) < len(conventions.cameras) or not fits or not found:
        instead = f"only {', '.join(found)}. Correct" if found else f"nor any. {layout.how_to_render} Or remove it from"
        raise InputError(f"{path} has no camera {missing[0]}, {instead} data.conventions.")
    notes.append(f"data.conventions is not used for {layout.suite}: it names none of {', '.join(found)}.")
    return None


def _select_by_layout(
    path: Path, layout: Layout, found: Mapping[str, object], widths: Mapping[str, int], notes: list[str]
) -> _Selection:
    size = widths.get("actions", "no")
    if layout.action is None or size != layout.action.size:
        what = layout.controller if layout.action is None else f"{size} numbers for {layout.controller}"
        cameras = f", and the cameras ({', '.join(found)})," if found else ""
        raise InputError(
            f"What the actions of {path} mean is unknown ({what}). Describe them{cameras} in data.conventions=FILE. "
            "See docs/demonstrations.md."
        )
    known = {role: camera for role, camera in layout.cameras.items() if camera.key in found}
    if found and not known:
        raise InputError(
            f"The roles of the cameras in {path} ({', '.join(found)}) are unknown. Give them in data.conventions=FILE."
        )
    notes += layout.action_notes
    return _Selection(layout.action, known, {"action": whole_column("actions", widths)})


def _select_by_conventions(
    path: Path, layout: Layout, sample: h5py.Group, conventions: Conventions, data: DataConfig, notes: list[str]
) -> _Selection:
    """A state field that the layout does not give is the array that `columns` names, or else the array of its name."""
    widths, own = array_widths(sample), _own_state(layout, sample)
    columns = named_columns(conventions, widths, str(path))
    columns["action"] = columns.get("action") or whole_column("actions", widths)
    require_action_size(conventions.action, width(columns["action"]), str(path))
    rest = [field for field in conventions.state if field not in columns]
    if vector := columns.pop("state", None):
        columns |= split_state_vector(vector, rest, data.state_sizes or {}, str(path))
    for field in rest:
        if field in columns or ("eef_quat" if field == AXIS_ANGLE else field) in own:
            continue
        if field in widths:
            columns[field] = whole_column(field, widths)
        elif conventions.state != Conventions.state:
            raise InputError(
                f"{path} has no state field {field}, only {', '.join(dict.fromkeys([*own, *widths]))}. "
                f"Correct `state` in data.conventions, or name its array there, as in `columns: {{{field}: NAME}}`."
            )
    rate = layout.rate_hz or (layout.action.rate_hz if layout.action else None)
    action, rate_notes = resolve_rate(conventions.action, data.states_rate(), rate, str(path))
    notes += rate_notes
    return _Selection(action, conventions.cameras, columns, conventions.axis_angle)


def _no_observations_error(path: Path, layout: Layout, widths: Mapping[str, int]) -> UnusableData:
    return UnusableData(
        f"{path} holds no camera frames, and no state that vla-rl knows",
        f"{layout.how_to_render} Or, for a policy without cameras, name its state among {', '.join(widths)} under "
        "`columns` in data.conventions=FILE.",
    )


def _unread_notes(path: Path, layout: Layout, sample: h5py.Group, selection: _Selection) -> list[str]:
    """Return notes on the observations that the file holds and that are not read."""
    found, read = image_sizes(sample), {camera.key for camera in selection.cameras.values()}
    read |= {column.key for columns in selection.columns.values() for column in columns}
    observed = list(found)
    if layout.keys is not None and isinstance(obs := sample.get("obs"), h5py.Group):
        read, observed = read | {*layout.keys.values()}, list(arrays(obs))
    notes = [] if found else [f"{path} holds no camera frames. {layout.how_to_render}"]
    if unread := [key for key in observed if key not in read]:
        notes.append(f"{', '.join(unread)} of {layout.suite} is left out. data.conventions=FILE can name what is read.")
    return notes


def _in_split(path: Path, file: h5py.File, layout: Layout, split: str | None, notes: list[str]) -> list[str]:
    """Return the episodes of `split`. robomimic's `mask/` lists them by split, and by the operator's skill."""
    masks = list(file.get("mask", ()))
    if not masks or split == "all" or (split is None and "train" not in masks):
        return layout.episodes
    if (split := split or "train") not in masks:
        raise unknown(f"data.split of {path}", split, ["all", *masks])
    listed = set(file["mask"][split].asstr()[()])
    kept = [name for name in layout.episodes if name.rpartition("/")[2] in listed]
    if others := len(layout.episodes) - len(kept):
        notes.append(
            f"{others} episodes of {path} are not in mask/{split}, and are left out. data.split=all uses them."
        )
    return kept


def _own_state(layout: Layout, episode: h5py.Group) -> dict[str, np.ndarray]:
    return layout.state(obs) if isinstance(obs := episode.get("obs"), h5py.Group) else {}


def _state(layout: Layout, selection: _Selection, episode: h5py.Group, name: str) -> dict[str, np.ndarray]:
    named = {field: each for field, each in selection.columns.items() if field not in ("action", "success")}
    fields = {field: read_columns(each, partial(rows_of, episode), name) for field, each in named.items()}
    return observed_state(_own_state(layout, episode) | fields, selection.branch, name)


def _episode(
    path: Path, layout: Layout, spec: EnvSpec, selection: _Selection, data: DataConfig, group: str
) -> Demonstration:
    name = f"{group.rpartition('/')[2]} of {path}"
    with _reading(path, name) as file:
        episode = file[group]
        read = partial(rows_of, episode)
        actions = read_columns(selection.columns["action"], read, name).astype(np.float32)
        rows, state = len(actions) + layout.extra_observations, _state(layout, selection, episode, name)
        shapes = {field: values.shape for field, values in state.items()}
        shapes |= {key: (len(episode["obs"][key]), *size) for key, size in image_sizes(episode).items()}
        expected: dict[str, tuple[int, ...]] = {field: (rows, size) for field, size in spec.state.items()}
        expected |= {camera.key: (rows, *spec.cameras[role]) for role, camera in selection.cameras.items()}
        for key, shape in expected.items():
            if shapes.get(key) != shape:
                has = f"has shape {list(shapes[key])}" if key in shapes else "is missing"
                raise corrupt(name, f"{key} {has}, and its {len(actions)} actions call for {list(shape)}")
        instruction = layout.instruction(episode) or data.instruction_of(layout.task)
        flags = selection.columns.get("success")
        success = success_from_flags(read_columns(flags, read, name)) if flags else layout.success(episode)
    if not instruction:
        raise InputError(
            f"{path} does not say what the robot was told to do in {layout.task}. Give data.instruction=TEXT."
        )
    if layout.observed_after_action:  # observation t then precedes action t + 1
        actions = actions[1:]
    length = len(actions)
    return Demonstration(
        name,
        Observation({}, {field: state[field][:length] for field in spec.state}, (instruction,) * length),
        actions,
        {role: partial(_frames, path, group, camera, name) for role, camera in selection.cameras.items()},
        success,
        notes=(NO_OUTCOME.format(flags[0].key),) if flags and success is None else (),
    )


def _frames(path: Path, group: str, camera: Camera, name: str, times: range) -> Iterator[np.ndarray]:
    for start in times[::_FRAMES_AT_ONCE]:
        with _reading(path, name) as file:
            block = file[group]["obs"][camera.key][start : min(start + _FRAMES_AT_ONCE, times.stop)]
        block = block[..., :3] if block.shape[3] in (3, 4) else block.transpose(0, 2, 3, 1)
        yield from (flip_frames(frame.copy(), camera) for frame in block)  # a view would keep the whole block
