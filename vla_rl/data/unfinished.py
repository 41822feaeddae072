"""The folder in which `collect` builds a simulator's dataset, and from which it goes on after an interruption."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import Episode, InputError, RunError
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot.metadata import EPISODE_LOG, RecordingInfo, StoredEpisode, whole_lines
from vla_rl.data.lerobot.writer import DatasetWriter, write_final
from vla_rl.storage import FORMAT_VERSION, remove, write_text

LOG, DATASET = "attempts.jsonl", "dataset"


class UnfinishedDataset:
    """Records into a working `folder`, from which `finish` moves the dataset.

    Beside the dataset is a log with a line of `settings`, and then a line for each attempt that was not kept.
    `settings` are all that decide an episode, and only a recording with the same ones is continued. `attempts` says
    whether each attempt so far succeeded.
    """

    def __init__(
        self, folder: Path, info: RecordingInfo, failures: bool, per_task: int, settings: Mapping[str, Any]
    ) -> None:
        self._folder, self._log, self._failures, root = folder, folder / LOG, failures, folder / DATASET
        given = json.loads(json.dumps({"format_version": FORMAT_VERSION, **settings}, default=str))
        head, *rows = _rows(self._log) or [{}]
        changed = [key for key, value in given.items() if head.get("settings", {}).get(key) != value]
        if changed and holds_episodes(folder):
            raise InputError(
                f"{folder} holds an unfinished recording with other settings ({', '.join(changed)}). "
                "Run its own command again to finish it, or delete that folder."
            )
        with self._writing():
            if changed or per_task < head.get("per_task", 0):  # it may hold more than is wanted now
                rows = []
                remove(root / EPISODE_LOG)
            if listed := [row for row in rows if row.get("listed")]:
                _adopt(root, info, listed)
            rows = [row for row in rows if not row.get("listed")]
            lines = [{"settings": given, "per_task": per_task}, *rows]
            write_text(self._log, "".join(json.dumps(line) + "\n" for line in lines))
            if not holds_episodes(folder):
                remove(root)
        self.dataset = DatasetWriter(root, info.spec, info.conventions, info.video)
        self.attempts = {Episode(**row["episode"]): bool(row["success"]) for row in rows}
        self.attempts |= {each.episode: bool(each.success) for each in self.dataset.episodes}

    def add(self, attempt: Demonstration) -> None:
        """Store an attempt if it succeeded or if failures are kept, and else only log it."""
        assert attempt.episode is not None
        with self._writing():
            if attempt.success or self._failures:
                self.dataset.add(attempt)
            else:
                with self._log.open("a", encoding="utf-8") as log:
                    log.write(json.dumps({"episode": vars(attempt.episode), "success": False}) + "\n")
                    log.flush()
                    os.fsync(log.fileno())
        self.attempts[attempt.episode] = bool(attempt.success)

    def finish(self, target: Path) -> None:
        """Complete the dataset, and rename it to `target`, which must be absent or empty."""
        with self._writing():
            self.dataset.publish()
            self.dataset.root.replace(target)

    @contextmanager
    def _writing(self) -> Iterator[None]:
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


def holds_episodes(folder: Path) -> bool:
    """Return whether an `UnfinishedDataset` has stored any episode in `folder`."""
    if not (folder / DATASET).is_dir():
        return False
    return bool(whole_lines(folder / DATASET / EPISODE_LOG)) or any(row.get("listed") for row in _rows(folder / LOG))


def _adopt(root: Path, info: RecordingInfo, rows: Sequence[Mapping[str, Any]]) -> None:
    """Take in the episodes of an earlier version, which `listed` them among the attempts, with running histograms."""
    remove(root / "meta")
    info.write(root)
    before: Mapping[str, Any] = {}
    lines = []
    for index, row in enumerate(rows):
        counts = {key: np.subtract(each, before.get(key, 0)) for key, each in row["histograms"].items()}
        write_final(root, index, {}, counts)
        before, listed = row["histograms"], row["listed"]
        lines.append(
            StoredEpisode(Episode(**row["episode"]), row["success"], listed["length"], *listed["tasks"]).line()
        )
    write_text(root / EPISODE_LOG, "".join(lines))


def _rows(log: Path) -> list[dict[str, Any]]:
    """Return the log's lines up to the first that is cut short or damaged."""
    rows = []
    for line in whole_lines(log):
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows
