"""The `data.*` and `expert.*` settings."""

from dataclasses import dataclass
from typing import Any, get_args

from vla_rl.config.text import read_yaml
from vla_rl.contracts import Conventions, bounded, require
from vla_rl.contracts.errors import MAX_EPISODES
from vla_rl.data.demonstration import Actor
from vla_rl.policy import PRESETS, load_conventions
from vla_rl.storage import user_path


@dataclass
class DataConfig:
    """The `data.*` settings: which episodes `read_demonstrations` reads, or where `collect` records them."""

    path: Any = None  # a folder, an HDF5 file or a Hub dataset; `sft` also takes a list of them
    episodes_per_task: int | None = bounded(None, ge=1, le=MAX_EPISODES)  # null: `collect` records 10, `sft` uses all
    failures: bool | None = None  # whether failed episodes are used or recorded; null: only off-policy RL uses them
    split: str | None = None  # a recording's or LeRobot's split, a robomimic mask, or all; null: `train`, else all
    max_damaged: float = bounded(0.2, ge=0, le=1)  # the share of episodes that may be left out as unreadable
    conventions: str | None = None  # a preset or a file: how frames and state are stored, and what actions mean
    state_sizes: Any = None  # {field: size}, where `conventions` leaves open how a state vector divides
    instruction: Any = None  # for files that store none: a text, or texts by task
    video: bool = False  # `collect` writes H.264 in place of lossless images
    successes: bool = True  # whether successful episodes are used
    acted_by: Any = None  # policy, expert, person, or a list of them: only their actions are used; null: anyone's

    def __post_init__(self) -> None:
        named = bool(self.paths) and all(isinstance(path, str | int) and path != "" for path in self.paths)
        require(named, "data.path", self.path, "a folder of demonstrations")
        sizes = self.state_sizes or {}
        whole = isinstance(sizes, dict) and all(isinstance(size, int) and size > 0 for size in sizes.values())
        require(whole, "data.state_sizes", sizes, "sizes by field, such as '{joint_pos: 7}'")
        texts = self.instruction.values() if isinstance(self.instruction, dict) else [self.instruction or ""]
        require(all(isinstance(text, str) for text in texts), "data.instruction", self.instruction, "text")
        require(self.successes or self.failures is not False, "data.failures", False, "true with data.successes=false")
        chosen_actors("data.acted_by", self.acted_by)

    @property
    def paths(self) -> list[Any]:
        return self.path if isinstance(self.path, list) else [self.path]

    def load_conventions(self) -> Conventions | None:
        return None if self.conventions is None else load_conventions(self.conventions, key="data.conventions")

    def states_rate(self) -> bool:
        """Return whether `conventions` state `rate_hz` themselves, and do not leave it to the default."""
        if self.conventions in PRESETS:
            return True
        return "rate_hz" in (read_yaml(user_path(self.conventions)).get("action") or {})

    def instruction_of(self, task: str) -> str | None:
        return self.instruction.get(task) if isinstance(self.instruction, dict) else self.instruction


def chosen_actors(key: str, value: Any) -> list[str] | None:
    """Return the actors that the setting `key` names, or None for anyone."""
    if value is None:
        return None
    names = value if isinstance(value, list) else [value]
    known = bool(names) and all(name in get_args(Actor) for name in names)
    require(known, key, value, f"{', '.join(get_args(Actor))}, or a list of them")
    return names


def unused_in_recording() -> dict[str, str]:
    """Return the `data.*` keys that `collect` refuses, each with the reason."""
    keys = ("split", "max_damaged", "state_sizes", "instruction", "successes", "acted_by")
    return {f"data.{key}": "it is for reading a dataset, and `collect` writes one" for key in keys}


@dataclass
class OptionalDataConfig(DataConfig):
    """The `data.*` settings of `train`, where `path` may stay null."""

    def __post_init__(self) -> None:
        if self.path is not None:
            super().__post_init__()


@dataclass
class ExpertConfig:
    """The `expert.*` settings of a simulator's scripted expert."""

    imperfection: float = bounded(0.5, ge=0)  # 0: exact; 1: a hasty teleoperator
