"""The sizes of a shrunken model, for which LeRobot's config has no keys."""

from dataclasses import asdict, dataclass
from pathlib import Path

from vla_rl.storage import damaged, read_json, write_json

SIZES = "vla_rl_sizes.json"


@dataclass(frozen=True)
class Sizes:
    """The language model and the expert share `depth` and `head_size`, since they attend together.

    A tower without a width keeps all its real ones. With one, its MLPs are twice as wide.
    """

    vocabulary: int
    vision_depth: int
    depth: int
    vision_width: int | None = None
    language_width: int | None = None
    expert_width: int | None = None
    head_size: int = 256

    def write(self, folder: Path) -> None:
        write_json(folder / SIZES, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Sizes | None":
        if not (folder / SIZES).exists():
            return None
        try:
            return cls(**read_json(folder / SIZES))
        except TypeError as error:
            raise damaged(folder / SIZES, error) from error
