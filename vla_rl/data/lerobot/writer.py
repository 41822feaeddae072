"""Writing episodes as a LeRobot v3.0 dataset, one at a time, so that a killed process loses no finished episode."""

import io
import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.contracts import AXIS_ANGLE, Camera, Conventions, EnvSpec, InputError, Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import (
    ACTION,
    CONVENTIONS,
    DATA_PATH,
    EPISODE_LOG,
    FILES_PER_CHUNK,
    FINAL_PATH,
    INFO,
    PLACE,
    STATE,
    STATISTICS,
    STEP_COLUMNS,
    SUCCESS,
    TASKS,
    TERMINATED,
    VIDEO_PATH,
    RecordingInfo,
    StoredEpisode,
    field_column,
    file_indices,
    has_task,
    whole_lines,
)
from vla_rl.data.lerobot.statistics import RunningStatistics, histogram, number_statistics, picture_statistics
from vla_rl.data.lerobot.tables import matrix
from vla_rl.data.lerobot.videos import pixel_format, write_frames
from vla_rl.storage import damaged, read_json, remove, replacing, write_text, writing

_LISTING = f"meta/episodes/{PLACE}.parquet"
_EPISODES_PER_LISTING = 25  # the newest listing is rewritten as it grows, and a reader opens them all
_HISTOGRAM = "histogram.{}"  # of a camera, beside the last observation, since a video's pixels cannot be counted again
_FILE_MB = 100  # for LeRobot's tools, when they rewrite the dataset
# LeRobot reads the tasks with pandas, and takes the text from the index.
_TASK_COLUMN = {
    "name": "task",
    "field_name": "task",
    "pandas_type": "unicode",
    "numpy_type": "object",
    "metadata": None,
}
_PANDAS_INDEX = {"index_columns": ["task"], "columns": [_TASK_COLUMN]}


class SettingsMismatch(InputError):
    """A recording cannot be continued, since the new episodes would have other settings than the stored ones."""


class EarlierLayout(SettingsMismatch):
    """A recording has the same settings, but the rows of an earlier version, which new ones cannot be mixed with."""


class DatasetWriter:
    """Records into `root`, or continues the recording there. Nothing is created before the first `add`.

    Every file is written aside, flushed and renamed. An episode counts once its line is in the log, which follows its
    files. Readers ignore what a killed `add` left, and the next `add` overwrites it. LeRobot's own index is written
    after each episode of a robot, and otherwise after every few and by `publish`.

    The first episode decides which of the optional columns the dataset has.
    """

    def __init__(self, root: Path, spec: EnvSpec, conventions: Conventions, video: bool) -> None:
        self.root, self._spec, self._conventions, self._video = root, spec, conventions, video
        rate = spec.action.rate_hz
        self._fps = int(rate) if rate == int(rate) else rate
        self._keys = [camera.key for camera in conventions.cameras.values()]
        self._load()

    def _load(self) -> None:
        """Begin where the recording on disk ends."""
        self._loaded_size = -1
        size, recording = self._log_size(), RecordingInfo.read(DatasetFiles(self.root))
        self.episodes: list[StoredEpisode] = []
        self._listed: list[dict[str, Any]] = []  # LeRobot's rows, from the first listing that is not yet full on disk
        self._instructions: dict[str, int] = {}
        self._blank: dict[str, np.ndarray] = {}  # each column's type and width, as an array without rows
        self._statistics, self._published = RunningStatistics(), 0
        self._whole_size = sum(len(line) + 1 for line in whole_lines(self.root / EPISODE_LOG))
        if recording is None:
            _require_empty(self.root)
        elif recording.episodes:
            self._require_same(recording)
            if (self.root / INFO).exists():
                self._published = read_json(self.root / INFO, "total_episodes")["total_episodes"]
            for index, stored in enumerate(recording.episodes):
                table = read_table(self._path(DATA_PATH, index), without=self._keys)
                final = read_table(self._path(FINAL_PATH, index), without=self._keys)
                counts = {key: matrix(final[_HISTOGRAM.format(key)], key).reshape(3, -1) for key in self._keys}
                self._count(stored, {key: matrix(table[key], key) for key in table.column_names}, counts)
        if self._published > len(self.episodes):
            raise damaged(self.root / EPISODE_LOG, f"it lists {len(self.episodes)} of {self._published} episodes")
        self._loaded_size = size

    @property
    def frames(self) -> int:
        return self._statistics.rows

    def add(self, episode: Demonstration) -> int:
        """Append `episode`, and return about how many bytes that took on disk."""
        if self._log_size() != self._loaded_size:  # another writer has added to it, or an `add` was interrupted
            self._load()
        seen = self._checked_observations(episode)
        assert episode.episode is not None
        index, length, text = len(self.episodes), len(episode), seen.instructions[0]
        numbers = self._numbers(episode)
        if not index:
            RecordingInfo(self._spec, self._conventions, self._video).write(self.root)
        columns = {key: _column(values) for key, values in numbers.items()}
        final = {field_column(name): _column(rows[length:]) for name, rows in seen.state.items() if len(rows) > length}
        histograms = {}
        for key, frames in self._conventions.frames(seen).items():
            histograms[key] = histogram(frames[:length])
            if len(frames) > length:
                final[key] = _images(frames[length:])
            if self._video:
                with replacing(self._video_path(key, index)) as aside:
                    write_frames(aside, frames[:length], self._fps)
            else:
                columns[key] = _images(frames[:length])
        write_table(self._path(DATA_PATH, index), pa.table(columns))
        write_final(self.root, index, final, histograms)
        facts = episode.actor, episode.version, episode.diverged
        stored = StoredEpisode(episode.episode, episode.success, length, text, *facts, final=len(seen) > length)
        self._append_to_log(stored)
        self._count(stored, numbers, histograms)
        self._loaded_size = self._log_size()

        written = sum(path.stat().st_size for path in self._files_of(index))
        full = len(self.episodes) % _EPISODES_PER_LISTING == 0
        if full or not self._published or self._spec.group == "robot":
            self.publish()
        return written + (self._path(_LISTING, index // _EPISODES_PER_LISTING).stat().st_size if full else 0)

    def publish(self) -> None:
        """Bring LeRobot's `meta/` up to date, each file after those that it refers to."""
        if self._log_size() != self._loaded_size:
            self._load()
        root, count = self.root, len(self.episodes)
        for path in self._files_of(count):  # what a killed `add` left, which LeRobot would read
            remove(path)
            remove(path.with_name(f".{path.name}.partial"))
        if count == self._published:
            return
        write_text(root / STATISTICS, json.dumps(self._statistics.to_dict()) + "\n")
        tasks = pa.table({"task_index": list(self._instructions.values()), "task": list(self._instructions)})
        write_table(root / TASKS, tasks.replace_schema_metadata({"pandas": json.dumps(_PANDAS_INDEX)}))
        for number, rows in groupby(self._listed, lambda row: row["episode_index"] // _EPISODES_PER_LISTING):
            write_table(self._path(_LISTING, number), pa.Table.from_pylist(list(rows)))
        write_text(root / INFO, json.dumps(self._info(), indent=2) + "\n")
        self._published = count
        self._listed = self._listed[len(self._listed) - count % _EPISODES_PER_LISTING :]

    def _require_same(self, recording: RecordingInfo) -> None:
        if recording.spec.state_frame is None and self._spec.state_frame is not None:
            raise SettingsMismatch(
                f"{self.root} was recorded by an earlier version of vla-rl, which executed actions otherwise, so it "
                f"cannot be continued. Its {len(recording.episodes)} episodes are unchanged. Record into a new folder; "
                "`sft` and `train` take both, as data.path=[OLD,NEW]."
            )
        differences = [
            *_differences(recording.spec, self._spec),
            *_differences(recording.conventions, self._conventions),
        ]
        if self._keys and recording.video != self._video:
            differences.append(f"video is {recording.video} there and {self._video} here")
        if differences:
            raise SettingsMismatch(
                f"{self.root} was recorded with other settings: {'; '.join(dict.fromkeys(differences))}. "
                "Use the same ones to continue it, or record into a new folder."
            )
        if not recording.logged:
            raise EarlierLayout(f"{self.root} has the rows of an earlier version of vla-rl. Record into a new folder.")

    def _checked_observations(self, episode: Demonstration) -> Observation:
        steps, rows = len(episode), len(episode.low_dim)
        if not steps or rows != steps or episode.actions.shape[1:] != (self._spec.action.size,):
            raise ValueError(f"{rows} observations have actions {episode.actions.shape}.")
        seen = episode.observations(include_final=True)
        state = {name: values.shape[1] for name, values in seen.state.items()}
        cameras = {role: tuple(frames.shape[1:3]) for role, frames in seen.images.items()}
        if (state, cameras) != (dict(self._spec.state), dict(self._spec.cameras)):
            raise ValueError(f"The observations have the state {state} and cameras {cameras}, unlike the spec.")
        if episode.episode is None or not has_task(self._spec, episode.episode):
            raise ValueError(f"The spec lacks the task of {episode.episode}.")
        return seen

    def _numbers(self, episode: Demonstration) -> dict[str, np.ndarray]:
        """Return all of the next episode's columns but its images."""
        length, seen = len(episode), episode.low_dim
        steps, task = np.arange(length), self._instructions.get(seen.instructions[0], len(self._instructions))
        endings = {SUCCESS: episode.success, TERMINATED: episode.terminated}
        numbers = {
            **({STATE: self._conventions.state_vector(seen)} if self._conventions.state else {}),
            ACTION: episode.actions.astype(np.float32),
            **{field_column(name): values for name, values in seen.state.items()},
            **{key: (steps == length - 1) & flag for key, flag in endings.items() if flag is not None},
            **{key: values for field, key in STEP_COLUMNS.items() if (values := getattr(episode, field)) is not None},
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, len(self.episodes)),
            "index": self.frames + steps,
            "task_index": np.full(length, task),
        }
        if not self._blank:
            return numbers
        numbers.setdefault(STEP_COLUMNS["env_rewards"], np.full(length, np.nan))
        return {key: numbers[key].astype(blank.dtype) for key, blank in self._blank.items()}  # the same in all files

    def _append_to_log(self, stored: StoredEpisode) -> None:
        path, line = self.root / EPISODE_LOG, stored.line().encode()
        with writing(path), path.open("ab") as log:
            log.truncate(self._whole_size)
            log.write(line)
            log.flush()
            os.fsync(log.fileno())
        self._whole_size += len(line)

    def _count(
        self, stored: StoredEpisode, numbers: Mapping[str, np.ndarray], histograms: Mapping[str, np.ndarray]
    ) -> None:
        """Count in the next episode, whose files are on disk."""
        index, length = len(self.episodes), len(numbers[ACTION])
        if index // _EPISODES_PER_LISTING >= self._published // _EPISODES_PER_LISTING:
            row = {"episode_index": index, "tasks": [stored.instruction], "length": length}
            row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
            clip = file_indices(index) | {"from_timestamp": 0.0, "to_timestamp": length / self._fps}
            for key in self._keys if self._video else ():
                row |= _prefixed(f"videos/{key}", clip)
            row |= _prefixed("data", file_indices(index))
            row |= _prefixed("meta/episodes", file_indices(index // _EPISODES_PER_LISTING))
            for key, values in numbers.items():
                row |= _prefixed(f"stats/{key}", number_statistics(values))
            for key, counts in histograms.items():
                row |= _prefixed(f"stats/{key}", picture_statistics(counts, length))
            self._listed.append(row)
        self._blank = self._blank or {key: values.reshape(length, -1)[:0] for key, values in numbers.items()}
        self._instructions.setdefault(stored.instruction, len(self._instructions))
        self._statistics.add(numbers, histograms)
        self.episodes.append(stored)

    def _log_size(self) -> int:
        return path.stat().st_size if (path := self.root / EPISODE_LOG).exists() else 0

    def _path(self, template: str, number: int) -> Path:
        return self.root / template.format(**file_indices(number))

    def _video_path(self, key: str, index: int) -> Path:
        return self.root / VIDEO_PATH.format(video_key=key, **file_indices(index))

    def _files_of(self, index: int) -> list[Path]:
        videos = [self._video_path(key, index) for key in self._keys if self._video]
        return [self._path(DATA_PATH, index), self._path(FINAL_PATH, index), *videos]

    def _names(self, key: str, size: int) -> list[str] | None:
        """Name a column's coordinates. LeRobot finds a gripper by its name, and a robot finds each motor so."""
        if key in (ACTION, STEP_COLUMNS["proposed"]):
            return list(self._spec.action.names)
        sizes = {**self._spec.state, AXIS_ANGLE: 3}
        fields = self._conventions.state if key == STATE else [name for name in sizes if field_column(name) == key]
        names = [f"{name}.{n}" if sizes[name] > 1 else name for name in fields for n in range(sizes[name])]
        return names if len(names) == size else None

    def _info(self) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for role, camera in self._conventions.cameras.items():
            height, width = self._spec.cameras[role]
            feature = {"dtype": "image", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
            video = {"height": height, "width": width, "channels": 3, "fps": self._fps, "codec": "h264"}
            info = _prefixed("video", video | {"pix_fmt": pixel_format(height, width)}, ".")
            features[camera.key] = feature | ({"dtype": "video", "info": info} if self._video else {})
        for key, blank in self._blank.items():
            size = blank.shape[1]
            features[key] = {"dtype": blank.dtype.name, "shape": [size], "names": self._names(key, size)}
        return {
            "codebase_version": "v3.0",
            "robot_type": self._spec.simulator,
            "total_episodes": len(self.episodes),
            "total_frames": self.frames,
            "total_tasks": len(self._instructions),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": _FILE_MB,
            "video_files_size_in_mb": _FILE_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if self._video else None,
            "features": features,
        }


def plain_conventions(spec: EnvSpec) -> Conventions:
    """Return default conventions: upright frames named by role, and LIBERO's state vector if `spec` has its fields."""
    cameras = {role: Camera(f"observation.images.{role}") for role in spec.cameras}
    usual = {"eef_pos", "eef_quat", "finger_pos"} <= spec.state.keys()
    return Conventions(spec.action, cameras) if usual else Conventions(spec.action, cameras, tuple(spec.state))


def _differences(stored: EnvSpec | Conventions, given: EnvSpec | Conventions) -> Iterator[str]:
    """Describe each setting in which `given` differs from `stored`."""
    for name in (field.name for field in fields(stored) if field.compare and field.name != "caveats"):
        there, here = getattr(stored, name), getattr(given, name)
        if name == "action":
            pairs = {f"action {part}": pair for part, pair in there.differences(here).items()}
        elif name == "protocol":  # it holds the pace, the limits and all else that decides what an action does
            both = ((key, there.get(key, "not set"), here.get(key, "not set")) for key in {**there, **here})
            pairs = {key: (f"'{was}'", f"'{now}'") for key, was, now in both if was != now}
        else:
            pairs = {name: (there, here)} if there != here else {}
        yield from (f"{what} is {pair[0]} there and {pair[1]} here" for what, pair in pairs.items())


def _require_empty(root: Path) -> None:
    """Refuse a folder with files, except those that a first `add` leaves if it is killed before marking the folder."""
    files = (path for path in root.rglob("*") if path.is_file() and not path.name.startswith("."))
    if root.is_file() or any(path != root / CONVENTIONS for path in files):
        raise InputError(f"{root} holds something other than a recording that can be continued. Name a new folder.")


def write_final(root: Path, index: int, observation: dict[str, pa.Array], histograms: Mapping[str, np.ndarray]) -> None:
    """Write the columns of an episode's last `observation`, if there are any, and each camera's `histogram`."""
    counts = {_HISTOGRAM.format(key): _column(np.reshape(each, (1, -1))) for key, each in histograms.items()}
    table = pa.table({"episode_index": [index], **observation, **counts})
    write_table(root / FINAL_PATH.format(**file_indices(index)), table)


def write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as aside:
        pq.write_table(table, aside)


def read_table(path: Path, without: Collection[str] = ()) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read([key for key in file.schema_arrow.names if key not in without], use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from error


def _prefixed(prefix: str, values: dict[str, Any], separator: str = "/") -> dict[str, Any]:
    return {f"{prefix}{separator}{key}": value for key, value in values.items()}


def _column(values: np.ndarray) -> pa.Array:
    """Convert `[T]` or `[T, n]` for Parquet. LeRobot stores a feature of one number as a scalar."""
    flat = pa.array(values.ravel())
    return flat if values[0].size == 1 else pa.FixedSizeListArray.from_arrays(flat, values[0].size)


def _images(frames: np.ndarray) -> pa.Array:
    return pa.array([{"bytes": _png(frame), "path": f"frame-{time:06d}.png"} for time, frame in enumerate(frames)])


def _png(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format="png", compress_level=1)
    return buffer.getvalue()
