"""The names in a LeRobot dataset, and the files of our own that `collect` adds to it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vla_rl.contracts import Conventions, EnvSpec, Episode
from vla_rl.contracts.conventions import OF_TRAINING
from vla_rl.data.files import Files
from vla_rl.policy.conventions import load_conventions
from vla_rl.policy.known import with_known
from vla_rl.storage import damaged, read_json, write_json

INFO, STATISTICS, TASKS = "meta/info.json", "meta/stats.json", "meta/tasks.parquet"
PLACE, FILES_PER_CHUNK = "chunk-{chunk_index:03d}/file-{file_index:03d}", 1000
DATA_PATH, VIDEO_PATH = f"data/{PLACE}.parquet", f"videos/{{video_key}}/{PLACE}.mp4"
STATE, ACTION, SUCCESS = "observation.state", "action", "next.success"
INTERVENED = "intervened"
ORIGIN = "meta/vla_rl.json"
CONVENTIONS = "meta/conventions.json"
"""A file by itself, so that it can be the `policy.conventions` of a policy that LeRobot trained on the dataset."""


def field_column(name: str) -> str:
    """Not under `observation.`, where a LeRobot policy would take the field for one more input."""
    return f"state.{name}"


def read_conventions(files: Files) -> Conventions | None:
    """A dataset's own, if it has any."""
    return load_conventions(str(path)) if (path := files.fetch(CONVENTIONS)).exists() else None


@dataclass(frozen=True)
class Origin:
    """Where a dataset was recorded. `episodes` is by LeRobot's `episode_index`.

    Only a `Journal` has `histograms`: its pictures' so far, by camera, from which it continues their statistics.
    """

    spec: EnvSpec
    conventions: Conventions
    episodes: Sequence[Episode]
    histograms: Mapping[str, list[list[int]]] | None = None

    @property
    def is_journal(self) -> bool:
        return self.histograms is not None

    def write(self, root: Path) -> None:
        known = with_known(self.spec)
        stated = {name: value for name in OF_TRAINING if (value := getattr(known, name)) is not None}
        write_json(root / CONVENTIONS, self.conventions.to_dict() | stated)
        values = {"spec": asdict(self.spec), "episodes": [vars(each) for each in self.episodes]}
        write_json(root / ORIGIN, values | ({"histograms": self.histograms} if self.is_journal else {}))

    @classmethod
    def read(cls, files: Files) -> "Origin | None":
        if not (path := files.fetch(ORIGIN)).exists():
            return None
        values, stored = read_json(path, "spec", "episodes"), files.fetch(CONVENTIONS)
        try:
            spec = EnvSpec.from_dict(values["spec"])
            episodes = [Episode(**episode) for episode in values["episodes"]]
            if strangers := {each.task for each in episodes} - {task.index for task in spec.tasks}:
                raise damaged(path, f"its spec lacks task {strangers.pop()}")
            return cls(spec, Conventions.from_dict(read_json(stored), str(stored)), episodes, values.get("histograms"))
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(path, error) from error
