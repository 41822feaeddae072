"""A LeRobot dataset as a `Source`. Row t holds an observation and the action that followed it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from vla_rl.contracts import Camera, Conventions, EnvSpec, InputError, Observation, Task
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration, Frames, Source, corrupt
from vla_rl.data.files import Files
from vla_rl.data.lerobot.contents import Contents, Listed, read_contents
from vla_rl.data.lerobot.layout import ACTION, CONVENTIONS, INTERVENED, ORIGIN, STATE, SUCCESS, Origin, field_column
from vla_rl.data.lerobot.tables import Rows, Tables, read_images
from vla_rl.data.lerobot.videos import last_frame, read_frames
from vla_rl.data.stored import field_sizes, observed_sizes, require_action_size, split_state, turned
from vla_rl.policy.conventions import PRESETS


def open_lerobot(files: Files, data: DataConfig) -> Source:
    origin = Origin.read(files)
    contents = read_contents(files, len(origin.episodes) if origin and origin.is_journal else None)
    if origin is None:
        return _foreign(files, contents, data)
    if [each.index for each in contents.episodes] != list(range(len(origin.episodes))):
        raise InputError(
            f"{files.name} has {len(contents.episodes)} episodes, and its {ORIGIN} lists {len(origin.episodes)}. If it "
            f"was edited, delete that file and give data.conventions={files.root / CONVENTIONS}."
        )
    reader = _Reader(files, contents, origin.conventions, origin, {})
    pairs, notes = list(zip(origin.episodes, contents.episodes, strict=True)), []
    if origin.is_journal:
        pairs = [(ours, listed) for ours, listed in pairs if listed.length > 1]
        if empty := len(origin.episodes) - len(pairs):
            notes.append(f"{empty} episodes of {files.name} ended before their first action, and are left out.")
    else:  # they were written as they finished, which depends on how many ran at once
        pairs.sort(key=lambda pair: (pair[0].task, pair[0].index))
    episodes = [(origin.spec.task(ours.task), partial(reader.read, listed)) for ours, listed in pairs]
    return Source(origin.spec, episodes, tuple(notes))


def _foreign(files: Files, contents: Contents, data: DataConfig) -> Source:
    if (conventions := data.load_conventions()) is None:
        raise InputError(
            f"{files.name} does not say what its actions and state mean, nor how its cameras "
            f"({', '.join(contents.cameras)}) are turned. Give data.conventions= a preset ({', '.join(PRESETS)}) "
            "or a file. See docs/demonstrations.md."
        )
    sizes = {}
    require_action_size(conventions.action, contents.shapes[_column(files, contents, ACTION)][0], files.name)
    if conventions.state:
        total = contents.shapes[_column(files, contents, STATE)][0]
        sizes = field_sizes(conventions, total, data.state_sizes or {}, files.name)
    reader = _Reader(files, contents, conventions, None, sizes)
    groups = enumerate(dict.fromkeys(each.tasks for each in contents.episodes))
    tasks = {texts: Task(index, " / ".join(texts), "", 0) for index, texts in groups}
    spec = EnvSpec(
        simulator=data.conventions if data.conventions in PRESETS else "dataset",
        suite=Path(files.name).absolute().name,
        tasks=tuple(tasks.values()),
        cameras={role: contents.cameras[camera.key] for role, camera in conventions.cameras.items()},
        state=observed_sizes(sizes),
        action=conventions.action,
    )
    notes = []
    if abs(contents.fps - conventions.action.rate_hz) > 0.1:
        notes.append(
            f"{files.name} says {contents.fps:g} frames a second. Each is taken for one action at the "
            f"{conventions.action.rate_hz:g} Hz of data.conventions."
        )
    return Source(spec, [(tasks[each.tasks], partial(reader.read, each)) for each in contents.episodes], tuple(notes))


def _column(files: Files, contents: Contents, usual: str) -> str:
    for key in (usual, {STATE: "state", ACTION: "actions"}[usual]):  # the second is openpi's name
        if key in contents.shapes:
            return key
    raise InputError(f"{files.name} has no {usual}, only {', '.join(contents.shapes)}. Add it with LeRobot's tools.")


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
    """The state is in a column per field if the dataset has an `origin`, and else in one vector of `sizes`."""

    def __init__(
        self, files: Files, contents: Contents, conventions: Conventions, origin: Origin | None, sizes: dict[str, int]
    ) -> None:
        self._files, self._contents, self._conventions = files, contents, conventions
        self._origin, self._sizes = origin, sizes
        for role, camera in conventions.cameras.items():
            if camera.key not in contents.cameras:
                raise InputError(
                    f"{files.name} has no camera {camera.key}, only {', '.join(contents.cameras) or 'none'}. "
                    f"Name the right one for '{role}' in data.conventions."
                )
        self._action = _column(files, contents, ACTION)
        self._vector = _column(files, contents, STATE) if sizes else None
        self._fields = {name: field_column(name) for name in (origin.spec.state if origin else ())}
        numbers = [self._action, self._vector, *self._fields.values(), "timestamp", "task_index"]
        videos = {key for each in contents.episodes[:1] for key in each.clips}
        self._tables = Tables(
            files,
            [key for key in numbers if key] + [key for key in (SUCCESS, INTERVENED) if key in contents.shapes],
            [camera.key for camera in conventions.cameras.values() if camera.key not in videos],
        )
        self._last_frame = cache(last_frame)

    def read(self, listed: Listed) -> Demonstration:
        name = f"Episode {listed.index} of {self._files.name}"
        rows, columns = self._tables.episode(listed, name)
        state = {field: columns[key] for field, key in self._fields.items()}
        if self._vector:
            if (width := columns[self._vector].shape[1]) != sum(self._sizes.values()):
                raise corrupt(name, f"{self._vector} has {width} numbers, not {sum(self._sizes.values())}")
            with np.errstate(invalid="ignore"):  # `Demonstration.check` names what is not finite
                state = split_state(columns[self._vector], self._sizes, self._conventions.axis_angle, name)
        try:
            told = tuple(self._contents.instructions[index] for index in columns["task_index"][:, 0].tolist())
        except KeyError as error:
            raise corrupt(name, f"meta/ has no task {error}") from error
        times = columns["timestamp"][:, 0].astype(np.float64)
        whole = Demonstration(
            name,
            Observation({}, state, told),
            columns[self._action].astype(np.float32),
            {role: self._frames(each, listed, rows, times, name) for role, each in self._conventions.cameras.items()},
            bool(columns[SUCCESS][-1, 0]) if SUCCESS in columns else None,
            self._origin.episodes[listed.index] if self._origin else None,
            columns[INTERVENED][:, 0].astype(bool) if INTERVENED in columns else None,
        )
        return _without_rest(whole) if self._origin and self._origin.is_journal else whole

    def _frames(self, camera: Camera, listed: Listed, rows: Rows, times: np.ndarray, name: str) -> Frames:
        size, fps = self._contents.cameras[camera.key], self._contents.fps
        stored: Frames = partial(read_images, rows, camera.key, self._files.root, name)
        if clip := listed.clips.get(camera.key):
            path, times = self._files.fetch(clip.file), clip.start + times
            if not np.isfinite(times).all() or (np.diff(times) < 0).any():
                raise corrupt(name, "its timestamps do not rise")
            try:
                last = self._last_frame(path)
            except ValueError as error:
                raise corrupt(name, f"{path} cannot be decoded ({error})") from error
            if times[-1] > min(last + 0.5 / fps, clip.end - 0.5 / fps):
                raise corrupt(name, f"its part of {path} has fewer frames than its {listed.length} actions")
            stored = partial(read_frames, path, times, fps, name)

        def frames(steps: range) -> Iterator[np.ndarray]:
            for frame in stored(steps):
                if frame.shape[:2] != size:
                    raise corrupt(name, f"{camera.key} is {frame.shape[:2]} pixels, and meta/ says {size}")
                yield turned(frame, camera)

        return frames
