"""Reading the `meta/` folder of LeRobot's versions 2.0, 2.1 and 3.0, and the files that vla-rl adds to it.

Many datasets were written by converters or by hand. What they leave out takes LeRobot's default, or is None here and is
derived from the rows.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import pyarrow as pa
import pyarrow.parquet as pq

from vla_rl.contracts import OF_TRAINING, Conventions, EnvSpec, Episode, InputError
from vla_rl.data.demonstration import Actor, UnusableData
from vla_rl.data.files import DatasetFiles
from vla_rl.policy import load_conventions
from vla_rl.policy.conventions import with_known_values
from vla_rl.storage import damaged, read_json, read_text, write_json

INFO, STATISTICS, TASKS = "meta/info.json", "meta/stats.json", "meta/tasks.parquet"
PLACE, FILES_PER_CHUNK = "chunk-{chunk_index:03d}/file-{file_index:03d}", 1000
DATA_PATH, VIDEO_PATH = f"data/{PLACE}.parquet", f"videos/{{video_key}}/{PLACE}.mp4"
STATE, ACTION, SUCCESS = "observation.state", "action", "next.success"
INTERVENED, TERMINATED = "intervened", "next.terminated"
# By the field of a `Demonstration`. LeRobot's policies would take a name that begins with `action` for their output.
STEP_COLUMNS = {
    "intervened": INTERVENED,
    "proposed": "proposed_action",
    "chunk_starts": "chunk_start",
    "rewards": "next.reward",
    "env_rewards": "next.env_reward",
}
FINAL_PATH = f"final/{PLACE}.parquet"
"""An episode's last observation. It is no row of `data/`, where it would need an action that nobody took."""
RECORDING_INFO, EPISODE_LOG = "meta/vla_rl.json", "meta/vla_rl_episodes.jsonl"
CONVENTIONS = "meta/conventions.json"
"""A separate file, so that it can be the `policy.conventions` of a policy that LeRobot trained on the dataset."""


Row = dict[str, Any]

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_VERSION_2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_VERSION_3_PATHS = {"data_path": DATA_PATH, "video_path": VIDEO_PATH}
_EPISODE_LINES, _TASK_LINES = "meta/episodes.jsonl", "meta/tasks.jsonl"
_TASK_TEXTS = ("task", "__index_level_0__")  # the text is a pandas index, which early versions left unnamed
_NOT_NUMBERS = ("image", "video", "string", "language", "audio")


@dataclass(frozen=True)
class Clip:
    """An episode's part of a video, in seconds."""

    file: str
    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True)
class EpisodeEntry:
    """What the dataset's index says about one episode."""

    index: int
    length: int | None  # in rows
    tasks: tuple[str, ...]  # empty if the index does not say
    table: str | None  # the Parquet file of its rows
    clips: Mapping[str, Clip]  # by camera key
    alone: bool  # whether `table` is named after this episode


@dataclass(frozen=True)
class ImageFeature:
    """A feature that holds an image in each row."""

    size: tuple[int, int] | None  # (height, width), as `meta/` has it
    video: bool
    depth: bool


@dataclass(frozen=True)
class Metadata:
    """The contents of `meta/`, in one form for all versions."""

    fps: float
    widths: Mapping[str, int]  # of the features that hold numbers
    pictures: Mapping[str, ImageFeature]
    instructions: Mapping[int, str]  # by `task_index`; empty where a task has no text
    episodes: list[EpisodeEntry]
    splits: Mapping[str, str]
    lost: list[UnusableData]  # the episodes that should be listed, and are not
    listed: int  # how many episodes LeRobot's index has


@dataclass(frozen=True)
class StoredEpisode:
    """A line of `EPISODE_LOG`. An episode counts once its line is whole."""

    episode: Episode
    success: bool | None = None
    length: int | None = None
    instruction: str = ""
    actor: Actor | None = None
    version: int | None = None
    diverged: bool | None = None
    final: bool = False  # whether its file under `final/` holds its last observation

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


@dataclass(frozen=True)
class RecordingInfo:
    """`meta/vla_rl.json`, the environment in which vla-rl recorded a dataset, and its `episodes` by `episode_index`.

    Earlier versions listed only the episodes' identities, in that file itself. Such a dataset is not `logged`. If it
    is a robot's, it has `final_rows`: each episode's last row is its last observation, with an action that nobody took.
    """

    spec: EnvSpec
    conventions: Conventions
    video: bool
    episodes: Sequence[StoredEpisode] = ()
    logged: bool = True
    final_rows: bool = False

    def write(self, root: Path) -> None:
        """Write all but the episodes."""
        known = with_known_values(self.spec)
        stated = {name: value for name in OF_TRAINING if (value := getattr(known, name)) is not None}
        write_json(root / CONVENTIONS, self.conventions.to_dict() | stated)
        write_json(root / RECORDING_INFO, {"spec": asdict(self.spec), "video": self.video})

    @classmethod
    def read(cls, files: DatasetFiles) -> "RecordingInfo | None":
        if not (path := files.fetch(RECORDING_INFO)).exists():
            return None
        values, stored = read_json(path, "spec"), files.fetch(CONVENTIONS)
        try:
            spec, conventions = EnvSpec.from_dict(values["spec"]), Conventions.from_dict(read_json(stored), str(stored))
            if "episodes" in values:
                episodes = [StoredEpisode(Episode(**each)) for each in values["episodes"]]
                video = bool(files.matching("videos/*"))
                found = cls(spec, conventions, video, episodes, logged=False, final_rows="histograms" in values)
            else:
                found, path = cls(spec, conventions, values["video"]), files.fetch(EPISODE_LOG)
                rows = map(json.loads, whole_lines(path))
                episodes = [StoredEpisode(**row | {"episode": Episode(**row["episode"])}) for row in rows]
            for each in episodes:
                if not has_task(spec, each.episode):
                    raise damaged(path, f"its spec lacks task {each.episode.task}")
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise damaged(path, error) from error
        return replace(found, episodes=episodes)


def has_task(spec: EnvSpec, episode: Episode) -> bool:
    parts = [part for part in spec.parts if part.suite == episode.suite] if spec.parts else [spec]
    return any(task.index == episode.task for part in parts for task in part.tasks)


def whole_lines(log: Path) -> list[bytes]:
    """Return the lines of a file that is appended to, without a last one that a kill has cut short."""
    return log.read_bytes().split(b"\n")[:-1] if log.exists() else []


def file_indices(number: int) -> dict[str, Any]:
    return {"chunk_index": number // FILES_PER_CHUNK, "file_index": number % FILES_PER_CHUNK}


def field_column(name: str) -> str:
    """Return a state field's column. It is not under `observation.`, where a LeRobot policy would take it as input."""
    return f"state.{name}"


def read_conventions(files: DatasetFiles) -> Conventions | None:
    """Return the dataset's own conventions, if it has any."""
    return load_conventions(str(path)) if (path := files.fetch(CONVENTIONS)).exists() else None


def read_metadata(files: DatasetFiles, recording: RecordingInfo | None = None) -> Metadata:
    """Read `meta/`. While a `recording` grows, LeRobot's index may be behind or ahead of it."""
    info = read_json(files.fetch(INFO), "fps", "features")
    version, storage = _version(files, info), info.get("storage_format")
    if version not in _VERSIONS or storage not in (None, "lerobot", "parquet"):
        raise InputError(
            f"{files.name} is a LeRobot {version} dataset{f' stored as {storage}' if storage else ''}, and vla-rl "
            f"reads {', '.join(_VERSIONS)} in Parquet. Convert it with LeRobot."
        )
    try:
        if not 0 < (fps := _number(info["fps"], "fps")) < math.inf:
            raise ValueError(f"fps is {fps}")
        widths, pictures = _features(info["features"])
        videos = [key for key, picture in pictures.items() if picture.video]
        shared = version == "v3.0" and "{episode_index" not in str(info.get("data_path"))
        listed, unread = (_version_3 if shared else _version_2)(files, info, videos)
        episodes = sorted({each.index: each for each in listed}.values(), key=lambda each: each.index)
        total = _whole_number(info, "total_episodes") or 0
        if recording is not None and (recording.logged or recording.final_rows):
            count = len(recording.episodes)
            episodes = [each for each in episodes if each.index < min(total, count)]
            episodes += [_unlisted(index, recording.episodes[index], videos) for index in range(total, count)]
            total = count
        instructions = _instructions(files, needed=not all(each.tasks for each in episodes))
        splits = info["splits"] if isinstance(info.get("splits"), dict) else {}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{files.root / 'meta'} is not as LeRobot writes it: {cause}. Correct that there.") from error
    lost = _lost(files, len(episodes), total, unread)
    return Metadata(fps, widths, pictures, instructions, episodes, splits, lost, len(listed))


def _unlisted(index: int, stored: StoredEpisode, videos: list[str]) -> EpisodeEntry:
    place = file_indices(index)
    clips = {key: Clip(VIDEO_PATH.format(video_key=key, **place)) for key in videos}
    return EpisodeEntry(index, stored.length, (stored.instruction,), DATA_PATH.format(**place), clips, alone=False)


def _version(files: DatasetFiles, info: Row) -> str:
    if (stated := info.get("codebase_version")) is None:
        return "v2.1" if files.matching(_EPISODE_LINES) else "v3.0"
    found = re.fullmatch(r"[vV]?(\d+)(\.\d+)?(\.\d+)?", str(stated).strip())
    return f"v{found[1]}{found[2] or '.0'}" if found else str(stated)


def _lost(files: DatasetFiles, listed: int, total: int, unread: list[str]) -> list[UnusableData]:
    count = f"{files.name} lists {listed} episodes, and total_episodes in its {INFO} is {total}"
    if unread:
        finding = f"{count}: {unread[0]} is cut short, as when a recording or a copy was interrupted"
        return [UnusableData(finding, "Copy it again, if there is a whole one.", max(total - listed, 1))]
    advice = "Correct that number if the others were removed on purpose."
    return [UnusableData(count, advice, total - listed)] if listed < total else []


def _features(features: Mapping[str, Row]) -> tuple[dict[str, int], dict[str, ImageFeature]]:
    widths, pictures = {}, {}
    for key, feature in features.items():
        stated = feature.get("shape") or []
        shape = [int(_number(n or 0, f"the shape of {key}")) for n in (stated if type(stated) is list else [stated])]
        if feature.get("dtype") in ("image", "video"):
            pictures[key] = _picture(key, feature, shape)
        elif feature.get("dtype") not in _NOT_NUMBERS:
            widths[key] = math.prod(shape)
    return widths, pictures


def _picture(key: str, feature: Row, shape: list[int]) -> ImageFeature:
    """Guess the image's size and kind. Datasets put the channels first or last, and often name the axes wrongly."""
    first, middle, last = shape if len(shape) == 3 else (*shape, 1) if len(shape) == 2 else (0, 0, 0)
    channels, size = (last, (first, middle)) if last in (1, 3, 4) else (first, (middle, last))
    facts = feature.get("info") or feature.get("video_info") or {}
    depth = facts.get("is_depth_map") or facts.get("video.is_depth_map") or (channels == 1 and "depth" in key.lower())
    return ImageFeature(size if all(size) else None, feature["dtype"] == "video", bool(depth))


def _version_2(files: DatasetFiles, info: Row, videos: list[str]) -> tuple[list[EpisodeEntry], list[str]]:
    """List episodes that each have their own files. Also return the parts of the index that cannot be read."""
    if (path := files.fetch(_EPISODE_LINES)).exists():
        rows, unread = _lines(path)
    else:
        numbers = (re.findall(r"\d+", Path(file).stem) for file in files.matching("data/*/*.parquet"))
        rows, unread = [{"episode_index": found[-1]} for found in numbers if found], []
    episodes, per_chunk = [], _whole_number(info, "chunks_size") or FILES_PER_CHUNK
    for row in rows:
        index = _index(row, "episode_index")
        place = {"episode_index": index} | dict.fromkeys(("episode_chunk", "chunk_index"), index // per_chunk)
        clips = {key: Clip(_path(info, "video_path", _VERSION_2_PATHS, place | {"video_key": key})) for key in videos}
        table = _path(info, "data_path", _VERSION_2_PATHS, place)
        episodes.append(EpisodeEntry(index, _whole_number(row, "length"), _tasks(row), table, clips, alone=True))
    return episodes, unread


def _version_3(files: DatasetFiles, info: Row, videos: list[str]) -> tuple[list[EpisodeEntry], list[str]]:
    """List episodes that share files. Also return the parts of the index that cannot be read."""

    def path(row: Row, template: str, prefix: str, **more: str) -> str | None:
        place = {key: _whole_number(row, f"{prefix}/{key}") for key in ("chunk_index", "file_index")}
        return None if None in place.values() else _path(info, template, _VERSION_3_PATHS, place | more)

    rows, unread = [], []
    for file in files.matching("meta/episodes/*/*.parquet"):
        try:
            rows += _rows(files.fetch(file))
        except (OSError, pa.ArrowException):
            unread.append(file)
    episodes = []
    for row in rows:
        clips = {}
        for key in videos:
            if video := path(row, "video_path", f"videos/{key}", video_key=key):
                start, end = (row.get(f"videos/{key}/{edge}_timestamp") for edge in ("from", "to"))
                clips[key] = Clip(video, float(start or 0), math.inf if end is None else float(end))
        length, first, stop = (_whole_number(row, key) for key in ("length", "dataset_from_index", "dataset_to_index"))
        if length is None and first is not None and stop is not None:
            length = stop - first
        table = path(row, "data_path", "data")
        episodes.append(EpisodeEntry(_index(row, "episode_index"), length, _tasks(row), table, clips, alone=False))
    return episodes, unread


def _instructions(files: DatasetFiles, needed: bool) -> dict[int, str]:
    """Return the text of each task. Damage is ignored unless they are `needed`, as when the index lacks them."""
    rows: list[Row] = []
    if (path := files.fetch(TASKS)).exists():
        try:
            rows = _rows(path)
        except (OSError, pa.ArrowException) as error:
            if needed:
                raise damaged(path, error) from error
    elif (path := files.fetch(_TASK_LINES)).exists():
        rows = _lines(path)[0]
    found = {}
    for place, row in enumerate(rows):
        index, texts = _whole_number(row, "task_index"), (row.get(key) for key in _TASK_TEXTS)
        found[place if index is None else index] = next((text for text in texts if _is_text(text)), "")
    return found


def _tasks(row: Row) -> tuple[str, ...]:
    listed = row.get("tasks", row.get("task"))
    return tuple(sorted({text for text in (listed if isinstance(listed, list) else [listed]) if _is_text(text)}))


def _is_text(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())


def _path(info: Row, key: str, defaults: Mapping[str, str], place: Mapping[str, Any]) -> str:
    template = info.get(key) or defaults[key]
    try:
        return template.format(**place)
    except (LookupError, ValueError) as error:
        raise ValueError(f"{key} in info.json is '{template}', and may name only {', '.join(place)}") from error


def _number(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError):
        return float(value)
    raise ValueError(f"{name} is {value!r}, and not a number")


def _whole_number(row: Row, key: str) -> int | None:
    """Read a count or None. pandas writes 2.0 in a column that has gaps, and some converters write "2"."""
    if row.get(key) is None or math.isnan(number := _number(row[key], key)):
        return None
    if number < 0 or not number.is_integer():
        raise ValueError(f"{key} is {row[key]!r}, and not a whole number")
    return int(number)


def _index(row: Row, key: str) -> int:
    if (found := _whole_number(row, key)) is None:
        raise KeyError(key)
    return found


def _lines(path: Path) -> tuple[list[Row], list[str]]:
    """Return the rows of a JSON Lines file, and the names of the lines that cannot be parsed."""
    rows, unread = [], []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            if line.strip():
                rows.append(json.loads(line))
        except json.JSONDecodeError:
            unread.append(f"line {number} of meta/{path.name}")
    return rows, unread


def _rows(path: Path) -> list[Row]:
    with pq.ParquetFile(path) as file:
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()
