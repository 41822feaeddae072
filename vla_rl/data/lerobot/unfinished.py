"""A dataset that is being recorded in a simulator. After a kill it goes on from its last whole episode.

Beside the dataset is a log: a line of settings, then one for each attempt. An episode counts once its line is whole.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import Conventions, EnvSpec, Episode, InputError, Observation, RunError
from vla_rl.data.lerobot.writer import Writer
from vla_rl.storage import FORMAT_VERSION, remove, write_text

LOG, DATASET = "attempts.jsonl", "dataset"


class Unfinished(Writer):
    """Records into `folder`. `settings` are all that decide an episode; only a recording with the same is continued.

    `attempts` says of each one so far whether it succeeded.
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
            self._remove_remains()

    def add(self, episode: Episode, observation: Observation, actions: np.ndarray, success: bool = True) -> None:
        """Takes every attempt, and keeps a failure only if that was asked for."""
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
        """Make the dataset whole, and rename it to `target`, which is absent or empty."""
        with self.writing():
            self.finish()
            self._root.replace(target)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RunError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            reason = os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else cause
            raise RunError(
                f"Cannot write in {self._folder}: {reason}. The finished episodes are kept there. "
                "Free some space or mend the cause, and run the same command again to go on."
            ) from error

    def _restore(self, row: dict[str, Any]) -> None:
        episode = Episode(**row["episode"])
        self.attempts[episode] = row["success"]
        if row["listed"]:
            self._take_up(episode, row["listed"]["tasks"][0])
            self._listed.append(row["listed"])
            self._histograms.update({key: np.array(counts) for key, counts in row["histograms"].items()})

    def _remove_remains(self) -> None:
        """Every file but those of the episodes that count."""
        numbers, keys = range(len(self.episodes)), [camera.key for camera in self._conventions.cameras.values()]
        kept = {self._table_path(n) for n in numbers} | {self._video_path(key, n) for key in keys for n in numbers}
        for path in [path for path in self._root.rglob("*") if path.is_file() and path not in kept]:
            remove(path)


def holds_episodes(folder: Path) -> bool:
    """Whether a recording there has anything to go on from."""
    return (folder / DATASET).is_dir() and any(row.get("listed") for row in _whole_lines(folder / LOG))


def _whole_lines(log: Path) -> list[dict[str, Any]]:
    """Up to the first that is cut short or damaged."""
    rows = []
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows
