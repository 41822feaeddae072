"""Recording LeRobot v3.0 datasets one episode at a time, so that a killed process loses no finished episode.

`IncrementalWriter` is for robots, and leaves a whole dataset after every episode. `ResumableWriter` is for `collect` in
a simulator, and writes the dataset's metadata only once, at the end.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import Conventions, EnvSpec, Episode, InputError, Observation, RunError
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import CONVENTIONS, INTERVENED, RECORDING_INFO, SUCCESS, RecordingInfo, read_metadata
from vla_rl.data.lerobot.writer import DatasetWriter, read_table
from vla_rl.storage import FORMAT_VERSION, damaged, remove, write_text

_EPISODES_PER_LISTING = 25  # the newest listing is rewritten by each `add`, and a reader opens them all


LOG, DATASET = "attempts.jsonl", "dataset"  # in the folder of a `ResumableWriter`


class SettingsMismatch(InputError):
    """A recording cannot be continued, since the new episodes would have other settings than the stored ones."""


class IncrementalWriter:
    """Records into `root`, or continues the recording there. Nothing is created before the first `add`.

    Every file is written aside, flushed and renamed, and no folder is ever replaced. An episode counts once
    `meta/vla_rl.json` lists it, which is written last. Readers ignore what a killed `add` left, and the next `add`
    overwrites it.
    """

    def __init__(self, root: Path, spec: EnvSpec, conventions: Conventions, video: bool) -> None:
        self.root, self._spec, self._conventions, self._video = root, spec, conventions, video
        self._appender: _Appender | None = None
        self._stamp: tuple[int, int] | None = None
        self._current()

    @property
    def episodes(self) -> int:
        return len(self._current().episodes)

    @property
    def outcomes(self) -> list[tuple[Episode, bool]]:
        """Every episode so far, including those of earlier jobs, and whether it succeeded."""
        return self._current().outcomes()

    def add(
        self, episode: Episode, observations: Observation, actions: np.ndarray, success: bool, intervened: np.ndarray
    ) -> None:
        """Append an episode of T `observations`, `actions` `[T, D]` and `intervened` flags `[T]`.

        The last row is the observation that ended the episode, with an action that nobody took.
        """
        rows = len(observations)
        if not rows or actions.shape != (rows, self._spec.action.size) or np.shape(intervened) != (rows,):
            raise ValueError(f"{rows} observations have actions {actions.shape} and flags {np.shape(intervened)}.")
        state = {name: values.shape[1] for name, values in observations.state.items()}
        cameras = {role: tuple(frames.shape[1:3]) for role, frames in observations.images.items()}
        if (state, cameras) != (dict(self._spec.state), dict(self._spec.cameras)):
            raise ValueError(f"The observations have the state {state} and cameras {cameras}, unlike the spec.")
        if all(task.index != episode.task for task in self._spec.tasks):
            raise ValueError(f"The spec lacks task {episode.task}.")
        flags = {SUCCESS: (np.arange(rows) == rows - 1) & bool(success), INTERVENED: np.array(intervened, bool)}
        # If this is interrupted, memory is ahead of the disk, and must be read from there again.
        appender, self._appender = self._current(), None
        appender.commit(episode, observations.on_host(), actions, flags)
        self._appender, self._stamp = appender, self._stamp_on_disk()

    def _current(self) -> "_Appender":
        """Return the writer, after reading the folder again if another writer has added to it meanwhile."""
        stamp = self._stamp_on_disk()
        if self._appender is None or stamp != self._stamp:
            self._appender, self._stamp = _Appender(self.root, self._spec, self._conventions, self._video), stamp
        return self._appender

    def _stamp_on_disk(self) -> tuple[int, int] | None:
        status = path.stat() if (path := self.root / RECORDING_INFO).exists() else None
        return (status.st_mtime_ns, status.st_size) if status else None


class _Appender(DatasetWriter):
    """A `DatasetWriter` that begins where the recording on disk ends."""

    def __init__(self, root: Path, spec: EnvSpec, conventions: Conventions, video: bool) -> None:
        super().__init__(root, spec, conventions, video)
        recording = RecordingInfo.read(DatasetFiles(root))
        if recording is None or not recording.is_incremental:
            _require_empty(root)
        elif recording.episodes:
            self._restore(recording)

    def outcomes(self) -> list[tuple[Episode, bool]]:
        successes = [bool(flags.any()) for flags in self._numbers.get(SUCCESS, ())]
        return list(zip(self.episodes, successes, strict=True))

    def commit(
        self, episode: Episode, observations: Observation, actions: np.ndarray, flags: dict[str, np.ndarray]
    ) -> None:
        if not self.episodes:
            self._write_recording_info()  # marks the folder as a recording before any other file is written
        if len(self.episodes) % _EPISODES_PER_LISTING == 0:
            self._listed.clear()
        self._add(episode, observations, actions, flags)
        self._write_metadata()
        self._write_recording_info()

    def _write_recording_info(self) -> None:
        histograms = {key: counts.tolist() for key, counts in self._histograms.items()}
        RecordingInfo(self._spec, self._conventions, self.episodes, histograms).write(self._root)

    def _listing(self, index: int) -> int:
        return index // _EPISODES_PER_LISTING

    def _restore(self, recording: RecordingInfo) -> None:
        count = len(recording.episodes)
        metadata = read_metadata(DatasetFiles(self._root), count)
        if recording.spec.state_frame is None and self._spec.state_frame is not None:
            raise SettingsMismatch(
                f"{self._root} was recorded by an earlier version of vla-rl, which executed actions otherwise, so it "
                f"cannot be continued. Its {count} episodes are unchanged. Record into a new folder; `sft` and "
                "`train` take both, as data.path=[OLD,NEW]."
            )
        differences = [
            *_differences(recording.spec, self._spec),
            *_differences(recording.conventions, self._conventions),
        ]
        if metadata.pictures and metadata.episodes and (video := bool(metadata.episodes[0].clips)) != self._video:
            differences.append(f"video is {video} there and {self._video} here")
        if differences:
            raise SettingsMismatch(
                f"{self._root} was recorded with other settings: {'; '.join(dict.fromkeys(differences))}. "
                "Use the same ones to continue it, or record into a new folder."
            )
        if len(metadata.episodes) != count:
            raise damaged(self._root / "meta", f"it lists {len(metadata.episodes)} of {count} episodes")
        for episode, listed in zip(recording.episodes, metadata.episodes, strict=True):
            self._count_existing(episode, next(iter(listed.tasks), ""))
        self._histograms.update({key: np.array(counts) for key, counts in (recording.histograms or {}).items()})
        self._listed = [
            row for row in read_table(self._listing_path(count - 1)).to_pylist() if row["episode_index"] < count
        ]


class ResumableWriter(DatasetWriter):
    """Records into a working `folder`, from which `publish` moves the finished dataset.

    Beside the dataset is a log with a line of `settings`, and then a line for each attempt. An episode counts once its
    line is whole. `settings` are all that decide an episode, and only a recording with the same ones is continued.
    `attempts` says whether each attempt so far succeeded.
    """

    def __init__(
        self,
        folder: Path,
        spec: EnvSpec,
        conventions: Conventions,
        video: bool,
        failures: bool,
        per_task: int,
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(folder / DATASET, spec, conventions, video)
        self._folder, self._log, self._failures = folder, folder / LOG, failures
        self.attempts: dict[Episode, bool] = {}
        given = json.loads(json.dumps({"format_version": FORMAT_VERSION, **settings}, default=str))
        head, *rows = _whole_lines(self._log) or [{}]
        if changed := [key for key, value in given.items() if head.get("settings", {}).get(key) != value]:
            if any(row["listed"] for row in rows):
                raise InputError(
                    f"{folder} holds an unfinished recording with other settings ({', '.join(changed)}). "
                    "Run its own command again to finish it, or delete that folder."
                )
            rows = []
        if per_task < head.get("per_task", 0):  # it may hold more than is wanted now
            rows = []
        with self.writing():
            lines = [{"settings": given, "per_task": per_task}, *rows]
            write_text(self._log, "".join(json.dumps(line) + "\n" for line in lines))
            for row in rows:
                self._restore(row)
            self._remove_leftovers()

    def add(self, episode: Episode, observation: Observation, actions: np.ndarray, success: bool = True) -> None:
        """Log an attempt, and store it if it succeeded or if failures are kept."""
        row: dict[str, Any] = {"episode": vars(episode), "success": success, "listed": None}
        with self.writing():
            if success or self._failures:
                super().add(episode, observation, actions, success)
                row |= {"listed": self._listed[-1], "histograms": {k: v.tolist() for k, v in self._histograms.items()}}
            with self._log.open("a", encoding="utf-8") as log:
                log.write(json.dumps(row) + "\n")
                log.flush()
                os.fsync(log.fileno())
        self.attempts[episode] = success

    def publish(self, target: Path) -> None:
        """Write the dataset's metadata, and rename it to `target`, which must be absent or empty."""
        with self.writing():
            self.finish()
            self._root.replace(target)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write into an error that says how to resume."""
        try:
            yield
        except (OSError, RunError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            reason = os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else cause
            raise RunError(
                f"Cannot write in {self._folder}: {reason}. The finished episodes are kept there. "
                "Free some space or fix the cause, and run the same command again to go on."
            ) from error

    def _restore(self, row: dict[str, Any]) -> None:
        episode = Episode(**row["episode"])
        self.attempts[episode] = row["success"]
        if row["listed"]:
            self._count_existing(episode, row["listed"]["tasks"][0])
            self._listed.append(row["listed"])
            self._histograms.update({key: np.array(counts) for key, counts in row["histograms"].items()})

    def _remove_leftovers(self) -> None:
        """Delete every file except those of the logged episodes."""
        numbers, keys = range(len(self.episodes)), [camera.key for camera in self._conventions.cameras.values()]
        kept = {self._table_path(n) for n in numbers} | {self._video_path(key, n) for key in keys for n in numbers}
        for path in [path for path in self._root.rglob("*") if path.is_file() and path not in kept]:
            remove(path)


def holds_episodes(folder: Path) -> bool:
    """Return whether a `ResumableWriter` has stored any episode in `folder`."""
    return (folder / DATASET).is_dir() and any(row.get("listed") for row in _whole_lines(folder / LOG))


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


def _whole_lines(log: Path) -> list[dict[str, Any]]:
    """Return the log's lines up to the first that is cut short or damaged."""
    rows = []
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows
