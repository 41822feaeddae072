"""A LeRobot dataset as a `Dataset`. Row t holds an observation and the action that followed it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from vla_rl.contracts import (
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
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import (
    NO_OUTCOME,
    Columns,
    Dataset,
    Demonstration,
    Frames,
    Unusable,
    at_rate,
    corrupt,
    divided,
    joined,
    named_columns,
    observed_sizes,
    observed_state,
    outcome,
    require_action_size,
    turned,
    whole_column,
    width,
)
from vla_rl.data.files import Files
from vla_rl.data.lerobot.contents import (
    ACTION,
    CONVENTIONS,
    INTERVENED,
    ORIGIN,
    STATE,
    SUCCESS,
    Contents,
    Listed,
    Origin,
    field_column,
    read_contents,
    read_conventions,
)
from vla_rl.data.lerobot.tables import Rows, Tables, read_images
from vla_rl.data.lerobot.videos import Videos, read_frames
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


@dataclass(frozen=True)
class Chosen:
    action: Columns
    state: Mapping[str, Columns]
    success: Columns  # empty if there is none

    @property
    def keys(self) -> list[str]:
        """Of the action and the state."""
        parts = (self.action, *self.state.values())
        return list(dict.fromkeys(column.key for part in parts for column in part))


def as_published(preset: str | None, conventions: Conventions, contents: Contents) -> Conventions:
    """A preset's conventions, under the names that this dataset has."""
    if all(camera.key in contents.pictures for camera in conventions.cameras.values()):
        return conventions
    for keys, columns in _PUBLISHED.get(preset or "", []):
        if all(key in contents.pictures for key in keys.values()):
            cameras = {role: replace(camera, key=keys[role]) for role, camera in conventions.cameras.items()}
            return replace(conventions, cameras=cameras, columns=columns)
    return conventions


def recorded_columns(fields: Mapping[str, int], action_size: int) -> Chosen:
    """Those that vla-rl writes."""
    widths = {ACTION: action_size, SUCCESS: 1} | {field_column(name): size for name, size in fields.items()}
    state = {name: whole_column(field_column(name), widths) for name in fields}
    return Chosen(whole_column(ACTION, widths), state, whole_column(SUCCESS, widths))


def choose_columns(conventions: Conventions, widths: Mapping[str, int], sizes: Mapping[str, int], name: str) -> Chosen:
    """What the conventions name, and else the usual columns. `sizes` say how a state vector divides."""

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
        own = divided(vector, rest, known | dict(sizes), name)
    elif absent := [field for field in rest if not own[field]]:
        raise lacking(f"the state field {absent[0]}", absent[0])
    state = {field: named.get(field) or own[field] for field in conventions.state}
    return Chosen(action, state, named.get("success") or first(*(key for key in _OUTCOMES if widths.get(key) == 1)))


def _own_names(field: str) -> list[str]:
    prefixes = (field_column(""), f"{STATE}.", "observation.", "")
    return [prefix + name for name in (field, _LONG_NAMES.get(field, field)) for prefix in prefixes]


_MEASURED = 3  # episodes whose pictures may overrule the size that `meta/` states


def open_lerobot(files: Files, data: DataConfig) -> Dataset:
    origin = Origin.read(files)
    contents = read_contents(files, len(origin.episodes) if origin and origin.is_journal else None)
    if not contents.episodes and contents.lost:
        raise contents.lost[0]
    source = _foreign(files, contents, data) if origin is None else _ours(files, contents, origin, data)
    return replace(source, notes=(*files.notes, *source.notes), lost=[*contents.lost, *source.lost])


def _ours(files: Files, contents: Contents, origin: Origin, data: DataConfig) -> Dataset:
    """`origin` goes by `episode_index`, so episodes may have been removed, but not numbered anew."""
    indices, count = [each.index for each in contents.episodes], len(origin.episodes)
    renumbered = len(indices) < count and not contents.lost and indices == list(range(len(indices)))
    if renumbered or max(indices, default=0) >= max(count, 1):
        raise InputError(
            f"{files.name} has {len(indices)} episodes, and its {ORIGIN} lists {count}. If it was edited, delete that "
            f"file. The dataset is then read by its {CONVENTIONS}."
        )
    columns = recorded_columns(origin.spec.state, origin.spec.action.size)
    reader = _Reader(files, contents, origin.conventions, columns, data, origin)
    pairs, notes = [(origin.episodes[each.index], each) for each in _in_split(files, contents, data)], []
    if origin.is_journal:
        if empty := sum(listed.length == 1 for _, listed in pairs):
            notes.append(f"{empty} episodes of {files.name} ended before their first action, and are left out.")
        pairs = [(ours, listed) for ours, listed in pairs if listed.length != 1]
    else:  # they were written as they finished, which depends on how many ran at once
        pairs.sort(key=lambda pair: (pair[0].task, pair[0].index))
    episodes = [(task := origin.spec.task(ours.task), partial(reader.read, listed, task)) for ours, listed in pairs]
    given, stored, used = data.load_conventions(), origin.conventions, ["split"]
    if given is not None and _agree(given, stored):
        used.append("conventions")
        if data.conventions not in PRESETS:  # every field is stored, so a file may choose others for the state vector
            stored = replace(stored, state=given.state)
            if problems := stored.misfits(origin.spec, "data.conventions"):
                raise InputError(f"{files.name} was recorded otherwise: {'; '.join(problems)}. Correct its `state`.")
    return Dataset(origin.spec, episodes, tuple(notes), stored, used=used, ours=True)


def _agree(given: Conventions, stored: Conventions) -> bool:
    return not given.action.differences(stored.action) and given.cameras == stored.cameras


def _foreign(files: Files, contents: Contents, data: DataConfig) -> Dataset:
    if (given := data.load_conventions() or read_conventions(files)) is None:
        raise InputError(
            f"{files.name} does not say what its actions and state mean, nor how its cameras "
            f"({', '.join(contents.pictures)}) are turned. Give data.conventions= a preset ({', '.join(PRESETS)}) "
            "or a file. See docs/demonstrations.md."
        )
    conventions = as_published(data.conventions, given, contents)
    columns = choose_columns(conventions, contents.widths, data.state_sizes or {}, files.name)
    # An action that is LIBERO's in all else is so in its rate too.
    stated = data.conventions is None or data.states_rate() or given.action == ActionSpec()
    action, notes = at_rate(given.action, stated, contents.fps, files.name)
    reader, suite = _Reader(files, contents, conventions, columns, data, None), Path(files.name).absolute().name

    tasks: dict[str, Task] = {}
    episodes, lost = [], []
    for listed in _in_split(files, contents, data):
        try:
            name = " / ".join(listed.tasks or reader.task_names(listed)) or suite
        except Unusable as error:
            lost.append(error)
        else:
            task = tasks.setdefault(name, Task(len(tasks), name, "", 0))
            episodes.append((task, partial(reader.read, listed, task)))
    spec = EnvSpec(
        simulator=data.conventions if data.conventions in PRESETS else "dataset",
        suite=suite,
        tasks=tuple(tasks.values()),
        cameras={role: reader.sizes[camera.key] for role, camera in conventions.cameras.items()},
        state=observed_sizes({field: width(each) for field, each in columns.state.items()}),
        action=action,
        **{name: getattr(given, name) for name in OF_TRAINING},
    )
    notes += _unread_notes(files, contents, conventions, columns)
    used = ["conventions", "split"] + ["state_sizes"] * (set(data.state_sizes or ()) <= columns.state.keys())
    stored = replace(given, action=action, columns={})
    return Dataset(spec, episodes, tuple(notes), stored, lost, used, outcomes_optional=True)


def _in_split(files: Files, contents: Contents, data: DataConfig) -> Sequence[Listed]:
    """LeRobot itself reads all the episodes, whatever `splits` says."""
    if data.split in (None, "all"):
        return contents.episodes
    if not (found := re.fullmatch(r"(\d+):(\d+)", str(contents.splits.get(data.split or "")))):
        raise unknown(f"data.split of {files.name}", data.split, ["all", *contents.splits])
    return [each for each in contents.episodes if int(found[1]) <= each.index < int(found[2])]


def _unread_notes(files: Files, contents: Contents, conventions: Conventions, columns: Chosen) -> list[str]:
    read = {*columns.keys, *(camera.key for camera in conventions.cameras.values())}
    observed = [key for key in contents.widths if key.startswith("observation.") or key == "state"]
    unread = [key for key in (*contents.pictures, *observed) if key not in read]
    taken = [column for part in (columns.action, *columns.state.values()) for column in part]
    for key in observed:
        numbers = {number for column in taken if column.key == key for number in column.coordinates}
        if numbers and (others := sorted(set(range(contents.widths[key])) - numbers)):
            unread.append(f"{key}{others}")
    if unread:
        return [f"{', '.join(unread)} of {files.name} is left out, since the conventions do not name it."]
    return []


def _without_rest(whole: Demonstration) -> Demonstration:
    """A journal's last row is there for its observation. Nobody took its action."""
    steps = len(whole) - 1
    return replace(
        whole,
        unseen=whole.unseen.take(range(steps)),
        actions=whole.actions[:steps],
        intervened=None if whole.intervened is None else whole.intervened[:steps],
        after=whole.unseen.take([steps]),
    )


class _Reader:
    """`sizes` is the (height, width) of each camera that is read, by its key."""

    def __init__(
        self,
        files: Files,
        contents: Contents,
        conventions: Conventions,
        columns: Chosen,
        data: DataConfig,
        origin: Origin | None,
    ) -> None:
        self._files, self._contents, self._conventions = files, contents, conventions
        self._columns, self._data, self._origin = columns, data, origin
        colour = [key for key, picture in contents.pictures.items() if not picture.depth]
        for role, camera in conventions.cameras.items():
            if camera.key not in colour:
                found = "holds depth in" if camera.key in contents.pictures else "has no camera"
                raise InputError(
                    f"{files.name} {found} {camera.key}, and its colour cameras are {', '.join(colour) or 'none'}. "
                    f"Name the right one for '{role}' in data.conventions."
                )
        keys = list(dict.fromkeys(camera.key for camera in conventions.cameras.values()))
        self._videos = {
            key: Videos(files, key, contents.episodes, contents.fps) for key in keys if contents.pictures[key].video
        }
        images, optional = [key for key in keys if key not in self._videos], [each.key for each in columns.success]
        self._tables = Tables(files, columns.keys, images, [*optional, INTERVENED])
        self.sizes = {key: self._size(key) for key in keys}

    def task_names(self, listed: Listed) -> list[str]:
        """For an episode whose tasks the index does not list."""
        known = self._contents.instructions
        if len(known) <= 1:
            return [text for text in known.values() if text]
        columns = self._tables.episode(listed, self._name(listed))[1]
        indices = np.unique(columns.get("task_index", [])).tolist()
        return sorted({known.get(index) or f"task {index:g}" for index in indices})

    def read(self, listed: Listed, task: Task) -> Demonstration:
        name, chosen = self._name(listed), self._columns
        rows, columns = self._tables.episode(listed, name)
        actions, notes = joined(chosen.action, columns.__getitem__, name).astype(np.float32), []
        fields = {field: joined(each, columns.__getitem__, name) for field, each in chosen.state.items()}
        stored, given = self._instructions(listed, columns, len(actions)), self._data.instruction_of(task.name) or ""
        if not (all(stored) or given):
            notes.append("the instruction is empty. data.instruction=TEXT would give them one")
        judged = chosen.success and chosen.success[0].key in columns
        success = outcome(joined(chosen.success, columns.__getitem__, name)) if judged else None
        if judged and success is None:
            notes.append(NO_OUTCOME.format(chosen.success[0].key))

        cameras = {}
        times = columns["timestamp"][:, 0].astype(np.float64) if "timestamp" in columns else None
        for role, camera in self._conventions.cameras.items():
            cameras[role], found = self._frames(camera, listed, rows, times)
            notes += found
        state = fields if self._origin else observed_state(fields, self._conventions.axis_angle, name)
        whole = Demonstration(
            name,
            Observation({}, state, tuple(text or given for text in stored)),
            actions,
            cameras,
            success,
            self._origin.episodes[listed.index] if self._origin else None,
            columns[INTERVENED][:, 0].astype(bool) if INTERVENED in columns else None,
            notes=tuple(dict.fromkeys(notes)),
            dataset=self._files.name,
        )
        return _without_rest(whole) if self._origin and self._origin.is_journal else whole

    def _name(self, listed: Listed) -> str:
        return f"Episode {listed.index} of {self._files.name}"

    def _instructions(self, listed: Listed, columns: dict[str, np.ndarray], length: int) -> list[str]:
        """Each row's own, or else the episode's if it has just one."""
        known = self._contents.instructions
        only = listed.tasks or tuple(known.values())
        fallback = only[0] if len(only) == 1 else ""
        if "task_index" not in columns or not known:
            return [fallback] * length
        indices = columns["task_index"][:, 0].tolist()
        if strangers := set(indices) - known.keys():
            if len(listed.tasks) == 1 == len(set(indices)):
                return [fallback] * length
            raise corrupt(self._name(listed), f"meta/ has no task {strangers.pop()}")
        return [known[index] or fallback for index in indices]

    def _size(self, key: str) -> tuple[int, int]:
        """LeRobot never checks the stated size, and datasets often exchange its height and width."""
        stated, measured = self._contents.pictures[key].size, []
        for listed in self._contents.episodes[:_MEASURED] if self._origin is None else ():
            name = self._name(listed)
            with suppress(Unusable):  # reading the episode says so
                if key in self._videos:
                    measured.append(self._videos[key].index(listed, name).size)
                else:
                    first = next(read_images(self._tables.episode(listed, name)[0], key, name, range(1)))
                    measured.append((first.shape[0], first.shape[1]))
            if stated in measured:
                break
        return stated if stated in measured and stated else next(iter(measured), stated or (0, 0))

    def _frames(
        self, camera: Camera, listed: Listed, rows: Rows, times: np.ndarray | None
    ) -> tuple[Frames, tuple[str, ...]]:
        name, size = self._name(listed), self.sizes[camera.key]

        def require_size(found: tuple[int, ...]) -> None:
            if found != size:
                raise corrupt(name, f"{camera.key} is {found} pixels, and {size} in the other episodes")

        stored: Frames = partial(read_images, rows, camera.key, name)
        notes: tuple[str, ...] = ()
        if videos := self._videos.get(camera.key):
            pairing = videos.pair(listed, rows.stop - rows.start, times, name)
            require_size(pairing.video.size)
            stored, notes = partial(read_frames, pairing, name), pairing.notes

        def frames(steps: range) -> Iterator[np.ndarray]:
            for frame in stored(steps):
                require_size(frame.shape[:2])
                yield turned(frame, camera)

        return frames, notes
