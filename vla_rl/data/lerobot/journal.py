"""A LeRobot v3.0 dataset that grows by one episode at a time, and loses none when its process is killed.

Every file is written aside and renamed, and no folder is ever replaced. An episode counts once `meta/vla_rl.json`
lists it, which is written last. Readers ignore what a killed `add` left, and the next `add` overwrites it.
"""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np

from vla_rl.contracts import Conventions, EnvSpec, Episode, InputError, Observation
from vla_rl.data.files import Files
from vla_rl.data.lerobot.contents import read_contents
from vla_rl.data.lerobot.layout import CONVENTIONS, INTERVENED, ORIGIN, SUCCESS, Origin
from vla_rl.data.lerobot.writer import Writer, read_table
from vla_rl.storage import damaged

_EPISODES_PER_LISTING = 25  # the newest listing is rewritten by each `add`, and a reader opens them all


class OtherSettings(InputError):
    """A recording cannot be continued, since its episodes would no longer be of one kind."""


class Journal:
    """Records into `root`, or continues the journal there. Nothing is made before the first `add`."""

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
        """Each episode so far, earlier jobs' too, and whether it succeeded."""
        return self._current().outcomes()

    def add(
        self, episode: Episode, observations: Observation, actions: np.ndarray, success: bool, intervened: np.ndarray
    ) -> None:
        """T rows each. The last is the observation that ended the episode, with an action that nobody took."""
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
        """Read again if another `Journal` has added to `root` meanwhile."""
        stamp = self._stamp_on_disk()
        if self._appender is None or stamp != self._stamp:
            self._appender, self._stamp = _Appender(self.root, self._spec, self._conventions, self._video), stamp
        return self._appender

    def _stamp_on_disk(self) -> tuple[int, int] | None:
        status = path.stat() if (path := self.root / ORIGIN).exists() else None
        return (status.st_mtime_ns, status.st_size) if status else None


class _Appender(Writer):
    """A writer that begins where the journal on disk ends."""

    def __init__(self, root: Path, spec: EnvSpec, conventions: Conventions, video: bool) -> None:
        super().__init__(root, spec, conventions, video)
        origin = Origin.read(Files(root))
        if origin is None or not origin.is_journal:
            _require_empty(root)
        elif origin.episodes:
            self._restore(origin)

    def outcomes(self) -> list[tuple[Episode, bool]]:
        successes = [bool(flags.any()) for flags in self._numbers.get(SUCCESS, ())]
        return list(zip(self.episodes, successes, strict=True))

    def commit(self, episode: Episode, seen: Observation, actions: np.ndarray, flags: dict[str, np.ndarray]) -> None:
        if not self.episodes:
            self._write_origin()  # marks the folder as a journal's, before anything can be left in it
        if len(self.episodes) % _EPISODES_PER_LISTING == 0:
            self._listed.clear()
        self._add(episode, seen, actions, flags)
        self._describe()
        self._write_origin()

    def _write_origin(self) -> None:
        histograms = {key: counts.tolist() for key, counts in self._histograms.items()}
        Origin(self._spec, self._conventions, self.episodes, histograms).write(self._root)

    def _listing(self, index: int) -> int:
        return index // _EPISODES_PER_LISTING

    def _restore(self, origin: Origin) -> None:
        count = len(origin.episodes)
        contents = read_contents(Files(self._root), count)
        if origin.spec.state_frame is None and self._spec.state_frame is not None:
            raise OtherSettings(
                f"{self._root} was recorded by an earlier version of vla-rl, which executed actions otherwise, so it "
                f"cannot be continued. Its {count} episodes are unchanged. Record into a new folder; `sft` and "
                "`train` take both, as data.path=[OLD,NEW]."
            )
        differences = [*_differences(origin.spec, self._spec), *_differences(origin.conventions, self._conventions)]
        if contents.pictures and contents.episodes and (video := bool(contents.episodes[0].clips)) != self._video:
            differences.append(f"video is {video} there and {self._video} here")
        if differences:
            raise OtherSettings(
                f"{self._root} was recorded with other settings: {'; '.join(dict.fromkeys(differences))}. "
                "Use the same ones to continue it, or record into a new folder."
            )
        if len(contents.episodes) != count:
            raise damaged(self._root / "meta", f"it lists {len(contents.episodes)} of {count} episodes")
        for episode, listed in zip(origin.episodes, contents.episodes, strict=True):
            self._take_up(episode, next(iter(listed.tasks), ""))
        self._histograms.update({key: np.array(counts) for key, counts in (origin.histograms or {}).items()})
        self._listed = [
            row for row in read_table(self._listing_path(count - 1)).to_pylist() if row["episode_index"] < count
        ]


def _differences(stored: EnvSpec | Conventions, given: EnvSpec | Conventions) -> Iterator[str]:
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
    """But for what a first `add` leaves if it is killed before it has marked the folder."""
    files = (path for path in root.rglob("*") if path.is_file() and not path.name.startswith("."))
    if root.is_file() or any(path != root / CONVENTIONS for path in files):
        raise InputError(f"{root} holds something else than a recording that can be continued. Name a new folder.")
