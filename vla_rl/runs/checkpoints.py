"""A run's numbered checkpoints: when one is due, which are kept, and which is the newest that is whole."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from vla_rl.contracts import InputError
from vla_rl.runs.folder import RunFolder
from vla_rl.storage import discard, replacing, without_advice

T = TypeVar("T")

_INTERVAL_S = 30.0
_INTERVAL_PER_SAVE = 30  # times as long as the last one took, where that is longer: a large policy's is gigabytes


def saved_numbers(folder: Path) -> set[int]:
    return {int(path.name) for path in folder.glob("[0-9]*") if path.name.isdecimal() and path.is_dir()}


class CheckpointFolder:
    """Folders named by an iteration. `faults` says what was wrong with each checkpoint that `whole` has passed over."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._saved_at, self._saving_s = run, time.monotonic(), 0.0
        self.faults: list[str] = []

    def path(self, number: int) -> Path:
        return self._run.checkpoints / f"{number:06d}"

    def numbers(self) -> set[int]:
        return saved_numbers(self._run.checkpoints)

    def due(self) -> bool:
        return time.monotonic() - self._saved_at > max(_INTERVAL_S, _INTERVAL_PER_SAVE * self._saving_s)

    @contextmanager
    def saving(self, number: int, keep: Collection[int]) -> Iterator[Path]:
        """Yield an empty folder to fill. Once that is whole and on disk, all others go but those to `keep`."""
        began = time.monotonic()
        self._run.require_there()
        with replacing(self.path(number)) as aside:
            aside.mkdir()
            yield aside
        for other in self.numbers() - {number, *keep}:
            discard(self.path(other))
        self._saved_at = time.monotonic()
        self._saving_s = self._saved_at - began

    def whole(self, read: Callable[[Path], T]) -> Iterator[T]:
        """Yield what `read` gives for each checkpoint that it does not refuse, from the newest on."""
        for number in sorted(self.numbers(), reverse=True):
            try:
                yield read(self.path(number))
            except InputError as error:
                self.faults.append(without_advice(error))
