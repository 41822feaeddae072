"""Reading a LeRobot dataset of demonstrations. Row t holds an observation and the action that followed it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import (
    OF_TRAINING,
    SPLITS,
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
    observed_sizes,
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
from vla_rl.data.demonstration import DatasetIndex, Demonstration, Frames, UnusableData, corrupt, flip_frames
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import (
    ACTION,
    CONVENTIONS,
    EPISODE_LOG,
    FINAL_PATH,
    INTERVENED,
    RECORDING_INFO,
    STATE,
    STEP_COLUMNS,
    SUCCESS,
    TERMINATED,
    EpisodeEntry,
    Metadata,
    RecordingInfo,
    StoredEpisode,
    field_column,
    file_indices,
    read_conventions,
    read_metadata,
    whole_lines,
)
from vla_rl.data.lerobot.tables import EpisodeRows, ParquetTables, read_images
from vla_rl.data.lerobot.videos import CameraVideos, read_frames
from vla_rl.policy import PRESETS

_ACTIONS, _VECTORS = (ACTION, "actions"), (STATE, "state")  # LeRobot's names, and openpi's
_OUTCOMES = (SUCCESS, "success", "is_success", "is_episode_successful", "next.reward", "reward")
_LONG_NAMES = {"joint_pos": "joint_position", "gripper_pos": "gripper_position"}  # DROID's

# A preset names a checkpoint's cameras. Each entry is a published dataset's own names for them, and its `columns`.
_PUBLISHED: dict[str, list[tuple[dict[str, str], dict[str, tuple[str, ...]]]]] = {
    "libero": [
        ({"scene": "image", "wrist": "wrist_image"}, {}),
        ({"scene": "observation.images.image", "wrist": "observation.images.wrist_image"}, {}),
    ],
    "droid": [
        ({"scene": "exterior_image_1_left", "wrist": "wrist_image_left"}, {}),
        # In LeRobot's port, `action` holds joint positions.
        (
            {"scene": "observation.images.exterior_1_left", "wrist": "observation.images.wrist_left"},
            {"action": ("action.joint_velocity", "action.gripper_position")},
        ),
    ],
}


_MEASURED = 3  # episodes whose images may overrule the size that `meta/` states


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that are read."""

    action: Columns
    state: Mapping[str, Columns]
    success: Columns  # empty if there is none

    @property
    def keys(self) -> list[str]:
        """The names of the arrays that hold the action and the state."""
        parts = (self.action, *self.state.values())
        return list(dict.fromkeys(column.key for part in parts for column in part))


def open_lerobot(files: DatasetFiles, data: DataConfig) -> DatasetIndex:
    """Read the dataset's metadata, and list its episodes without reading them."""
    recording = RecordingInfo.read(files)
    metadata = read_metadata(files, recording)
    if not metadata.episodes and metadata.lost:
        raise metadata.lost[0]
    source = (
        _open_foreign(files, metadata, data) if recording is None else _open_recorded(files, metadata, recording, data)
    )
    return replace(source, notes=(*files.notes, *source.notes), lost=[*metadata.lost, *source.lost])


def _open_recorded(files: DatasetFiles, metadata: Metadata, recording: RecordingInfo, data: DataConfig) -> DatasetIndex:
    """Open a dataset that vla-rl recorded. Episodes may have been removed from it, but not renumbered."""
    indices, count = [each.index for each in metadata.episodes], len(recording.episodes)
    if recording.logged:  # LeRobot's index may lag, and the log may have grown since it was read
        edited = any(each.length != recording.episodes[each.index].length for each in metadata.episodes)
        edited |= metadata.listed > count and metadata.listed > len(whole_lines(files.fetch(EPISODE_LOG)))
    else:
        renumbered = len(indices) < count and not metadata.lost and indices == list(range(len(indices)))
        edited = renumbered or max(indices, default=0) >= max(count, 1)
    if edited:
        raise InputError(
            f"{files.name} has {metadata.listed} episodes, which are not the {count} that vla-rl recorded there. If it "
            f"was edited, delete its {RECORDING_INFO}. The dataset is then read by its {CONVENTIONS}."
        )
    columns = recorded_columns(recording.spec.state, recording.spec.action.size)
    reader = _EpisodeReader(files, metadata, recording.conventions, columns, data, recording)
    entries, notes = list(_in_recorded_split(files, metadata, recording, data)), []
    held_out = len(metadata.episodes) - len(entries) if data.split is None else 0
    if recording.final_rows:
        if empty := sum(entry.length == 1 for entry in entries):
            notes.append(f"{empty} episodes of {files.name} ended before their first action, and are left out.")
        entries = [entry for entry in entries if entry.length != 1]
    elif recording.spec.group != "robot":  # they were written as they finished, which depends on how many ran at once
        entries.sort(key=lambda entry: _order(recording.episodes[entry.index]))
    episodes = [
        (task := recording.spec.task_of(recording.episodes[entry.index].episode), partial(reader.read, entry, task))
        for entry in entries
    ]
    given, stored, used = data.load_conventions(), recording.conventions, ["split"]
    if given is not None and _agree(given, stored):
        used.append("conventions")
        if data.conventions not in PRESETS:  # every field is stored, so a file may choose others for the state vector
            stored = replace(stored, state=given.state)
            if problems := stored.misfits(recording.spec, "data.conventions"):
                raise InputError(f"{files.name} was recorded otherwise: {'; '.join(problems)}. Correct its `state`.")
    return DatasetIndex(
        recording.spec, episodes, tuple(notes), stored, used_keys=used, recorded_by_vla_rl=True, held_out=held_out
    )


def _in_recorded_split(
    files: DatasetFiles, metadata: Metadata, recording: RecordingInfo, data: DataConfig
) -> Sequence[EpisodeEntry]:
    """Return the episodes that were played on `data.split`, unless the user has divided the dataset anew."""
    if data.split == "all" or (data.split in metadata.splits and set(metadata.splits) != {"train"}):
        return _in_split(files, metadata, data)
    if (wanted := data.split or "train") not in SPLITS:
        raise unknown(f"data.split of {files.name}", data.split, ["all", *dict.fromkeys([*SPLITS, *metadata.splits])])
    return [each for each in metadata.episodes if recording.episodes[each.index].episode.split == wanted]


def _order(stored: StoredEpisode) -> tuple[Any, ...]:
    episode = stored.episode
    return stored.version or 0, episode.suite, episode.task, episode.index, episode.draw


def _agree(given: Conventions, stored: Conventions) -> bool:
    return not given.action.differences(stored.action) and given.cameras == stored.cameras


def _open_foreign(files: DatasetFiles, metadata: Metadata, data: DataConfig) -> DatasetIndex:
    """Open a dataset that another program wrote, whose meaning the conventions must give."""
    if (given := data.load_conventions() or read_conventions(files)) is None:
        raise InputError(
            f"{files.name} does not say what its actions and state mean, nor how its cameras "
            f"({', '.join(metadata.pictures)}) are turned. Give data.conventions= a preset ({', '.join(PRESETS)}) "
            "or a file. See docs/demonstrations.md."
        )
    conventions = as_published(data.conventions, given, metadata)
    columns = choose_columns(conventions, metadata.widths, data.state_sizes or {}, files.name)
    # An action that equals LIBERO's in everything else keeps LIBERO's rate too.
    stated = data.conventions is None or data.states_rate() or given.action == ActionSpec()
    action, notes = resolve_rate(given.action, stated, metadata.fps, files.name)
    reader, suite = _EpisodeReader(files, metadata, conventions, columns, data, None), Path(files.name).absolute().name

    tasks: dict[str, Task] = {}
    episodes, lost = [], []
    for entry in _in_split(files, metadata, data):
        try:
            name = " / ".join(entry.tasks or reader.task_names(entry)) or suite
        except UnusableData as error:
            lost.append(error)
        else:
            task = tasks.setdefault(name, Task(len(tasks), name, "", 0))
            episodes.append((task, partial(reader.read, entry, task)))
    spec = EnvSpec(
        simulator=data.conventions if data.conventions in PRESETS else "dataset",
        suite=suite,
        tasks=tuple(tasks.values()),
        cameras={role: reader.sizes[camera.key] for role, camera in conventions.cameras.items()},
        state=observed_sizes({field: width(each) for field, each in columns.state.items()}),
        action=action,
        **{name: getattr(given, name) for name in OF_TRAINING},
    )
    notes += _unread_notes(files, metadata, conventions, columns)
    used = ["conventions", "split"]
    if set(data.state_sizes or ()) <= columns.state.keys():
        used.append("state_sizes")
    stored = replace(given, action=action, columns={})
    return DatasetIndex(spec, episodes, tuple(notes), stored, lost, used, outcomes_optional=True)


def as_published(preset: str | None, conventions: Conventions, metadata: Metadata) -> Conventions:
    """Return a preset's conventions with the camera and column names that this published dataset uses."""
    if all(camera.key in metadata.pictures for camera in conventions.cameras.values()):
        return conventions
    for keys, columns in _PUBLISHED.get(preset or "", []):
        if all(key in metadata.pictures for key in keys.values()):
            cameras = {role: replace(camera, key=keys[role]) for role, camera in conventions.cameras.items()}
            return replace(conventions, cameras=cameras, columns=columns)
    return conventions


def recorded_columns(fields: Mapping[str, int], action_size: int) -> ColumnSelection:
    """Return the columns of a dataset that vla-rl wrote."""
    widths = {ACTION: action_size, SUCCESS: 1} | {field_column(name): size for name, size in fields.items()}
    state = {name: whole_column(field_column(name), widths) for name in fields}
    return ColumnSelection(whole_column(ACTION, widths), state, whole_column(SUCCESS, widths))


def choose_columns(
    conventions: Conventions, widths: Mapping[str, int], sizes: Mapping[str, int], name: str
) -> ColumnSelection:
    """Return the columns that the conventions name, or else the usual ones. `sizes` split a state vector."""

    def first(*keys: str) -> Columns:
        return next((whole_column(key, widths) for key in keys if key in widths), [])

    def lacking(what: str, entry: str) -> InputError:
        return InputError(
            f"{name} has no column for {what}, only {', '.join(widths)}. Name one or several in data.conventions=FILE, "
            f"as in `columns: {{{entry}: [COLUMN, COLUMN]}}`."
        )

    named = named_columns(conventions, widths, name)
    if not (action := named.get("action") or first(*_ACTIONS)):
        raise lacking("the action", "action")
    require_action_size(conventions.action, width(action), name)

    rest = [field for field in conventions.state if field not in named]
    own = {field: first(*_own_names(field)) for field in rest}
    if rest and (vector := named.get("state") or first(*_VECTORS)):
        known = {field: width(columns) for field, columns in own.items() if columns}
        own = split_state_vector(vector, rest, known | dict(sizes), name)
    elif absent := [field for field in rest if not own[field]]:
        raise lacking(f"the state field {absent[0]}", absent[0])
    state = {field: named.get(field) or own[field] for field in conventions.state}
    return ColumnSelection(
        action, state, named.get("success") or first(*(key for key in _OUTCOMES if widths.get(key) == 1))
    )


def _own_names(field: str) -> list[str]:
    """Return the names under which a state field may have a column of its own."""
    prefixes = (field_column(""), f"{STATE}.", "observation.", "")
    return [prefix + name for name in (field, _LONG_NAMES.get(field, field)) for prefix in prefixes]


def _in_split(files: DatasetFiles, metadata: Metadata, data: DataConfig) -> Sequence[EpisodeEntry]:
    """Return the episodes of `data.split`. By default that is all of them, whatever `splits` says, as in LeRobot."""
    if data.split in (None, "all"):
        return metadata.episodes
    if not (found := re.fullmatch(r"(\d+):(\d+)", str(metadata.splits.get(data.split or "")))):
        raise unknown(f"data.split of {files.name}", data.split, ["all", *metadata.splits])
    return [each for each in metadata.episodes if int(found[1]) <= each.index < int(found[2])]


def _unread_notes(
    files: DatasetFiles, metadata: Metadata, conventions: Conventions, columns: ColumnSelection
) -> list[str]:
    """Return a note on the observations that the dataset holds and that are not read."""
    read = {*columns.keys, *(camera.key for camera in conventions.cameras.values())}
    observed = [key for key in metadata.widths if key.startswith("observation.") or key == "state"]
    unread = [key for key in (*metadata.pictures, *observed) if key not in read]
    taken = [column for part in (columns.action, *columns.state.values()) for column in part]
    for key in observed:
        numbers = {number for column in taken if column.key == key for number in column.coordinates}
        if numbers and (others := sorted(set(range(metadata.widths[key])) - numbers)):
            unread.append(f"{key}{others}")
    if unread:
        return [f"{', '.join(unread)} of {files.name} is left out, since the conventions do not name it."]
    return []


def _followed_by(frames: Frames, length: int, last: Frames) -> Frames:
    """Return the `length` `frames`, and then the only one of `last`."""

    def joined(steps: range) -> Iterator[np.ndarray]:
        if steps.start < length:
            yield from frames(range(steps.start, min(steps.stop, length)))
        if steps.stop > length:
            yield from last(range(1))

    return joined


class _EpisodeReader:
    """Reads the episodes of one dataset. `sizes` holds (height, width) of each camera that is read, by its key."""

    def __init__(
        self,
        files: DatasetFiles,
        metadata: Metadata,
        conventions: Conventions,
        columns: ColumnSelection,
        data: DataConfig,
        recording: RecordingInfo | None,
    ) -> None:
        self._files, self._metadata, self._conventions = files, metadata, conventions
        self._columns, self._data, self._recording = columns, data, recording
        colour = [key for key, picture in metadata.pictures.items() if not picture.depth]
        for role, camera in conventions.cameras.items():
            if camera.key not in colour:
                found = "holds depth in" if camera.key in metadata.pictures else "has no camera"
                raise InputError(
                    f"{files.name} {found} {camera.key}, and its colour cameras are {', '.join(colour) or 'none'}. "
                    f"Name the right one for '{role}' in data.conventions."
                )
        keys = list(dict.fromkeys(camera.key for camera in conventions.cameras.values()))
        self._videos = {
            key: CameraVideos(files, key, metadata.episodes, metadata.fps)
            for key in keys
            if metadata.pictures[key].video
        }
        images, optional = [key for key in keys if key not in self._videos], [each.key for each in columns.success]
        optional += [*STEP_COLUMNS.values(), TERMINATED] if recording else [INTERVENED]
        self._tables = ParquetTables(files, columns.keys, images, optional)
        self._finals = ParquetTables(files, [field_column(name) for name in columns.state], keys, [])
        self.sizes = {key: self._size(key) for key in keys}

    def task_names(self, entry: EpisodeEntry) -> list[str]:
        """Find an episode's tasks from its rows, where the index does not list them."""
        known = self._metadata.instructions
        if len(known) <= 1:
            return [text for text in known.values() if text]
        columns = self._tables.episode(entry, self._name(entry))[1]
        indices = np.unique(columns.get("task_index", [])).tolist()
        return sorted({known.get(index) or f"task {index:g}" for index in indices})

    def read(self, entry: EpisodeEntry, task: Task) -> Demonstration:
        name, chosen = self._name(entry), self._columns
        rows, columns = self._tables.episode(entry, name)
        actions, notes = read_columns(chosen.action, columns.__getitem__, name).astype(np.float32), []
        fields = {field: read_columns(each, columns.__getitem__, name) for field, each in chosen.state.items()}
        stored, given = self._instructions(entry, columns, len(actions)), self._data.instruction_of(task.name) or ""
        if not (all(stored) or given):
            notes.append("the instruction is empty. data.instruction=TEXT would give them one")
        has_outcome = chosen.success and chosen.success[0].key in columns
        success = success_from_flags(read_columns(chosen.success, columns.__getitem__, name)) if has_outcome else None
        if has_outcome and success is None:
            notes.append(NO_OUTCOME.format(chosen.success[0].key))

        cameras = {}
        times = columns["timestamp"][:, 0].astype(np.float64) if "timestamp" in columns else None
        for role, camera in self._conventions.cameras.items():
            cameras[role], found = self._frames(camera, entry, rows, times)
            notes += found
        state = fields if self._recording else observed_state(fields, self._conventions.axis_angle, name)
        whole = Demonstration(
            name,
            Observation({}, state, tuple(text or given for text in stored)),
            actions,
            cameras,
            success,
            intervened=columns[INTERVENED][:, 0].astype(bool) if INTERVENED in columns else None,
            notes=tuple(dict.fromkeys(notes)),
            dataset=self._files.name,
        )
        return whole if self._recording is None else self._as_recorded(whole, entry, columns, self._recording)

    def _as_recorded(
        self, whole: Demonstration, entry: EpisodeEntry, columns: dict[str, np.ndarray], recording: RecordingInfo
    ) -> Demonstration:
        """Add what only a recording of vla-rl says."""
        stored = recording.episodes[entry.index]
        if recording.final_rows:
            steps = whole.part(0, len(whole) - 1)
            return replace(steps, episode=stored.episode, success=whole.success, terminated=None, diverged=None)
        fields: dict[str, Any] = {
            field: columns[key] if field == "proposed" else columns[key][:, 0]
            for field, key in STEP_COLUMNS.items()
            if key in columns and np.isfinite(columns[key]).all()
        }
        fields |= {name: getattr(stored, name) for name in ("episode", "actor", "version", "diverged")}
        if TERMINATED in columns:
            fields["terminated"] = bool(columns[TERMINATED].any())
        if stored.final:
            place = replace(entry, length=1, table=FINAL_PATH.format(**file_indices(entry.index)))
            row, numbers = self._finals.episode(place, whole.name)
            state = {name: numbers[field_column(name)] for name in whole.low_dim.state}
            fields["final_low_dim"] = Observation({}, state, whole.low_dim.instructions[-1:])
            fields["cameras"] = {
                role: _followed_by(
                    whole.cameras[role],
                    len(whole),
                    self._upright(partial(read_images, row, camera.key, whole.name), camera, whole.name),
                )
                for role, camera in self._conventions.cameras.items()
            }
        return replace(whole, **fields)

    def _name(self, entry: EpisodeEntry) -> str:
        return f"Episode {entry.index} of {self._files.name}"

    def _instructions(self, entry: EpisodeEntry, columns: dict[str, np.ndarray], length: int) -> list[str]:
        """Return each row's own instruction, or else the episode's if it has just one."""
        known = self._metadata.instructions
        only = entry.tasks or tuple(known.values())
        fallback = only[0] if len(only) == 1 else ""
        if "task_index" not in columns or not known:
            return [fallback] * length
        indices = columns["task_index"][:, 0].tolist()
        if unknown_tasks := set(indices) - known.keys():
            if len(entry.tasks) == 1 == len(set(indices)):
                return [fallback] * length
            raise corrupt(self._name(entry), f"meta/ has no task {unknown_tasks.pop()}")
        return [known[index] or fallback for index in indices]

    def _size(self, key: str) -> tuple[int, int]:
        """Measure a camera's size. LeRobot never checks the stated one, and datasets often swap height and width."""
        stated, measured = self._metadata.pictures[key].size, []
        for entry in self._metadata.episodes[:_MEASURED] if self._recording is None else ():
            name = self._name(entry)
            with suppress(UnusableData):  # reported when the episode is read
                if key in self._videos:
                    measured.append(self._videos[key].index(entry, name).size)
                else:
                    first = next(read_images(self._tables.episode(entry, name)[0], key, name, range(1)))
                    measured.append((first.shape[0], first.shape[1]))
            if stated in measured:
                break
        return stated if stated in measured and stated else next(iter(measured), stated or (0, 0))

    def _frames(
        self, camera: Camera, entry: EpisodeEntry, rows: EpisodeRows, times: np.ndarray | None
    ) -> tuple[Frames, tuple[str, ...]]:
        name = self._name(entry)
        if (videos := self._videos.get(camera.key)) is None:
            return self._upright(partial(read_images, rows, camera.key, name), camera, name), ()
        pairing = videos.pair(entry, rows.stop - rows.start, times, name)
        self._require_size(pairing.video.size, camera, name)
        return self._upright(partial(read_frames, pairing, name), camera, name), pairing.notes

    def _upright(self, stored: Frames, camera: Camera, name: str) -> Frames:
        def frames(steps: range) -> Iterator[np.ndarray]:
            for frame in stored(steps):
                self._require_size(frame.shape[:2], camera, name)
                yield flip_frames(frame, camera)

        return frames

    def _require_size(self, found: tuple[int, ...], camera: Camera, name: str) -> None:
        if found != (size := self.sizes[camera.key]):
            raise corrupt(name, f"{camera.key} is {found} pixels, and {size} in the other episodes")
