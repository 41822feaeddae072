"""The episodes that a run records in its folder."""

import math
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

from vla_rl.contracts import EnvSpec
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import RecordingInfo
from vla_rl.data.lerobot.writer import DatasetWriter, SettingsMismatch, plain_conventions
from vla_rl.data.reading import RECORDED, recordings_in
from vla_rl.policy.memory import GIB


def open_recording(folder: Path, spec: EnvSpec) -> DatasetWriter:
    """Return the dataset for a run's episodes. If `folder` cannot be continued, it lies beside that."""
    for number in count(1):
        with suppress(SettingsMismatch):
            root = folder.with_name(f"{folder.name}-{number}") if number > 1 else folder
            return DatasetWriter(root, spec, plain_conventions(spec), video=False)
    raise AssertionError("a folder that does not exist takes any settings")


class TrainingRecording:
    """One rank's part of the episodes of `train`. Opening it writes nothing.

    A robot keeps every episode, and those of `val` and `test` in a dataset apart. A simulator keeps its `train`
    episodes until the run's datasets take `gib`, which is None for a robot. The ranks share what is left equally.
    """

    def __init__(self, run: Path, spec: EnvSpec, gib: float | None, rank: int = 0, ranks: int = 1) -> None:
        self._train = open_recording(run / (f"{RECORDED}-rank{rank}" if rank else RECORDED), spec)
        self._held_out = open_recording(run / f"{RECORDED}-held-out", spec) if gib is None else None
        self._room = math.inf
        self._earlier: Counter[object] = Counter()
        if gib is not None:
            roots = recordings_in(run)
            taken = sum(path.stat().st_size for root in roots for path in root.rglob("*") if path.is_file())
            self._room = (gib * GIB - taken) / ranks
            for info in filter(None, (RecordingInfo.read(DatasetFiles(root)) for root in roots)):
                self._earlier.update((each.episode, each.version) for each in info.episodes)

    @property
    def full(self) -> bool:
        return self._room <= 0

    def add(self, episode: Demonstration) -> None:
        """Store `episode`, unless a resumed run in a simulator has only played it again."""
        assert episode.episode is not None
        key = episode.episode, episode.version
        if episode.episode.split != "train":
            if self._held_out is not None:
                self._held_out.add(episode)
        elif self._earlier[key]:
            self._earlier[key] -= 1
        elif not self.full:
            self._room -= self._train.add(episode)

    def publish(self) -> None:
        """Let LeRobot see every episode so far."""
        self._train.publish()
