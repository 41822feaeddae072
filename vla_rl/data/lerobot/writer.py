"""Writing LeRobot v3.0, with separate files for each episode. Only numbers stay in memory, for exact quantiles."""

import io
import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.contracts import AXIS_ANGLE, Camera, Conventions, EnvSpec, Episode, Observation
from vla_rl.data.lerobot.metadata import (
    ACTION,
    DATA_PATH,
    FILES_PER_CHUNK,
    INFO,
    PLACE,
    STATE,
    STATISTICS,
    SUCCESS,
    TASKS,
    VIDEO_PATH,
    RecordingInfo,
    field_column,
)
from vla_rl.data.lerobot.tables import matrix
from vla_rl.data.lerobot.videos import pixel_format, write_frames
from vla_rl.storage import damaged, replacing, write_text

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.arange(256) / 255


_LISTING = f"meta/episodes/{PLACE}.parquet"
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


class DatasetWriter:
    """Fills the new folder `root` with episodes. It is a dataset once `finish` returns."""

    def __init__(self, root: Path, spec: EnvSpec, conventions: Conventions, video: bool) -> None:
        self._root, self._spec, self._conventions, self._video = root, spec, conventions, video
        rate = spec.action.rate_hz
        self._fps = int(rate) if rate == int(rate) else rate
        self.episodes: list[Episode] = []
        self.frames = 0
        self._listed: list[dict[str, Any]] = []
        self._instructions: dict[str, int] = {}
        self._numbers: dict[str, list[np.ndarray]] = defaultdict(list)
        self._histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((3, 256), np.int64))

    def add(self, episode: Episode, observation: Observation, actions: np.ndarray, success: bool = True) -> None:
        """Write an episode. `actions[t]` was taken after seeing row t of `observation`."""
        self._add(episode, observation, actions, {SUCCESS: (np.arange(len(actions)) == len(actions) - 1) & success})

    def finish(self) -> None:
        self._write_metadata()
        RecordingInfo(self._spec, self._conventions, self.episodes).write(self._root)

    def _add(self, episode: Episode, observation: Observation, actions: np.ndarray, flags: dict[str, Any]) -> None:
        """Write an episode's files. `flags` are further columns, each bool `[T]`."""
        index, length, text = len(self.episodes), len(actions), observation.instructions[0]
        steps = np.arange(length)
        numbers = {
            **({STATE: self._conventions.state_vector(observation)} if self._conventions.state else {}),
            ACTION: actions.astype(np.float32),
            **{field_column(name): values for name, values in observation.state.items()},
            **flags,
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, index),
            "index": self.frames + steps,
            "task_index": np.full(length, self._instructions.setdefault(text, len(self._instructions))),
        }
        listed = {"episode_index": index, "tasks": [text], "length": length}
        listed |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        columns, statistics = {}, {}
        for key, values in numbers.items():
            earlier = self._numbers[key]
            values = values.astype(earlier[0].dtype) if earlier else values  # a column has one type in all files
            earlier.append(values.reshape(length, -1).copy())
            columns[key], statistics[key] = _column(values), number_statistics(values)
        for key, frames in self._conventions.frames(observation).items():
            self._histograms[key] += (counts := histogram(frames))
            statistics[key] = picture_statistics(counts, length)
            if self._video:
                with replacing(self._video_path(key, index)) as aside:
                    write_frames(aside, frames, self._fps)
                clip = _file_indices(index) | {"from_timestamp": 0.0, "to_timestamp": length / self._fps}
                listed |= _prefixed(f"videos/{key}", clip)
            else:
                columns[key] = pa.array(
                    [{"bytes": _png(f), "path": f"frame-{t:06d}.png"} for t, f in enumerate(frames)]
                )
        write_table(self._table_path(index), pa.table(columns))
        listed |= _prefixed("data", _file_indices(index))
        listed |= _prefixed("meta/episodes", _file_indices(self._listing(index)))
        for key, values_by_name in statistics.items():
            listed |= _prefixed(f"stats/{key}", values_by_name)
        self._listed.append(listed)
        self.episodes.append(episode)
        self.frames += length

    def _write_metadata(self) -> None:
        """Write LeRobot's `meta/`, each file after those that it refers to."""
        root, numbers = self._root, {key: np.concatenate(parts) for key, parts in self._numbers.items()}
        statistics = {key: number_statistics(values) for key, values in numbers.items()}
        statistics |= {key: picture_statistics(counts, self.frames) for key, counts in self._histograms.items()}
        write_text(root / STATISTICS, json.dumps(statistics, indent=2) + "\n")
        tasks = pa.table({"task_index": list(self._instructions.values()), "task": list(self._instructions)})
        write_table(root / TASKS, tasks.replace_schema_metadata({"pandas": json.dumps(_PANDAS_INDEX)}))
        write_table(self._listing_path(len(self.episodes) - 1), pa.Table.from_pylist(self._listed))
        write_text(root / INFO, json.dumps(self._info(numbers), indent=2) + "\n")

    def _listing(self, index: int) -> int:
        """Return the number of the file under `meta/episodes/` that lists this episode."""
        return 0

    def _listing_path(self, index: int) -> Path:
        return self._root / _LISTING.format(**_file_indices(self._listing(index)))

    def _table_path(self, number: int) -> Path:
        return self._root / DATA_PATH.format(**_file_indices(number))

    def _video_path(self, key: str, number: int) -> Path:
        return self._root / VIDEO_PATH.format(video_key=key, **_file_indices(number))

    def _count_existing(self, episode: Episode, text: str) -> None:
        """Count in the next episode, whose files are on disk already."""
        path, pictures = self._table_path(len(self.episodes)), [each.key for each in self._conventions.cameras.values()]
        table = read_table(path, without=pictures)
        for key in table.column_names:
            self._numbers[key].append(matrix(table[key], key))
        self._instructions.setdefault(text, len(self._instructions))
        self.episodes.append(episode)
        self.frames += len(table)

    def _names(self, key: str, size: int) -> list[str] | None:
        """Name a column's coordinates. LeRobot finds a gripper by its name, and a robot finds each motor so."""
        if key == ACTION:
            return list(self._spec.action.names)
        sizes = {**self._spec.state, AXIS_ANGLE: 3}
        fields = self._conventions.state if key == STATE else [name for name in sizes if field_column(name) == key]
        names = [f"{name}.{n}" if sizes[name] > 1 else name for name in fields for n in range(sizes[name])]
        return names if len(names) == size else None

    def _info(self, numbers: dict[str, np.ndarray]) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for role, camera in self._conventions.cameras.items():
            height, width = self._spec.cameras[role]
            feature = {"dtype": "image", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
            video = {"height": height, "width": width, "channels": 3, "fps": self._fps, "codec": "h264"}
            info = _prefixed("video", video | {"pix_fmt": pixel_format(height, width)}, ".")
            features[camera.key] = feature | ({"dtype": "video", "info": info} if self._video else {})
        for key, values in numbers.items():
            size = values[0].size
            features[key] = {"dtype": values.dtype.name, "shape": [size], "names": self._names(key, size)}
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


def write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as aside:
        pq.write_table(table, aside)


def read_table(path: Path, without: Collection[str] = ()) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read([key for key in file.schema_arrow.names if key not in without], use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from error


def number_statistics(values: np.ndarray) -> dict[str, Any]:
    """Return LeRobot's statistics of `values` `[T]` or `[T, n]`."""
    # One sort of contiguous rows is several times faster than `np.quantile`, and a recording does this per episode.
    rows = np.array(values.reshape(len(values), -1).T, np.float64, order="C")
    rows.sort()
    found = {"min": rows[:, 0], "max": rows[:, -1], "mean": rows.mean(1), "std": rows.std(1)}
    for name, share in _QUANTILES.items():
        below, part = divmod(share * (len(values) - 1), 1)
        found[name] = (1 - part) * rows[:, int(below)] + part * rows[:, int(below) + (part > 0)]
    return {name: each.tolist() for name, each in found.items()} | {"count": [len(values)]}


def histogram(frames: np.ndarray) -> np.ndarray:
    """Count the values `[3, 256]` in uint8 `[T, H, W, 3]`. Counts add up over episodes, so no image need be kept."""
    return np.sum([[np.bincount(frame[..., c].ravel(), minlength=256) for c in range(3)] for frame in frames], axis=0)


def picture_statistics(counts: np.ndarray, frames: int) -> dict[str, Any]:
    """Return LeRobot's statistics from a `histogram`: per channel, from 0 to 1, shaped `[3, 1, 1]`."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    mean = shares @ _LEVELS
    found = {
        "min": np.where(counts > 0, _LEVELS, 1.0).min(axis=1),
        "max": np.where(counts > 0, _LEVELS, 0.0).max(axis=1),
        "mean": mean,
        "std": np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1)),
        **{name: _LEVELS[(shares.cumsum(axis=1) >= share).argmax(axis=1)] for name, share in _QUANTILES.items()},
    }
    return {name: each.reshape(3, 1, 1).tolist() for name, each in found.items()} | {"count": [frames]}


def _file_indices(number: int) -> dict[str, Any]:
    return {"chunk_index": number // FILES_PER_CHUNK, "file_index": number % FILES_PER_CHUNK}


def _prefixed(prefix: str, values: dict[str, Any], separator: str = "/") -> dict[str, Any]:
    return {f"{prefix}{separator}{key}": value for key, value in values.items()}


def _column(values: np.ndarray) -> pa.Array:
    """Convert `[T]` or `[T, n]` for Parquet. LeRobot stores a feature of one number as a scalar."""
    flat = pa.array(values.ravel())
    return flat if values[0].size == 1 else pa.FixedSizeListArray.from_arrays(flat, values[0].size)


def _png(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format="png", compress_level=1)
    return buffer.getvalue()
