"""An episode's identity, and what an environment offers, as data that a policy can be checked against."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vla_rl.contracts.action import ActionSpec

SPLITS = ("train", "val", "test")


def derive_seed(*parts: str | int) -> int:
    """A 64-bit seed that depends on `parts` alone, on every machine and in every process."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Episode:
    """`task` is the index in the whole suite. `draw` tells apart visits to one start state."""

    suite: str
    task: int
    split: str
    index: int
    draw: int = 0

    @property
    def start_seed(self) -> int:
        return derive_seed("start", self.suite, self.task, self.split, self.index)

    def noise_seed(self, seed: int) -> int:
        return derive_seed("noise", self.start_seed, self.draw, seed)


@dataclass(frozen=True)
class Task:
    """`index` is the place in the whole suite. `test_states` is how many exist; None means any number."""

    index: int
    name: str
    instruction: str
    max_steps: int
    test_states: int | None = None


@dataclass(frozen=True)
class EnvSpec:
    """The chosen tasks of one suite, and the shape and meaning of what crosses the contract.

    `cameras` maps a role ("scene", "wrist") to (height, width). `state` maps a field to its size; the
    usual ones are `eef_pos` (m), `eef_quat` (xyzw), `finger_pos` (m) and `joint_pos` (rad). `protocol`
    holds whatever else a published score must state, such as the renderer. `caveats` are sentences that
    a run prints and its report shows. `group` is the section of the settings that it follows from.

    `state_frame` is that of `eef_pos`: "base" for the arm's base and a Franka Hand's tool centre, "world" for a
    simulator's own origin and grip site, or None if it is not known.

    `share` is how much of a delta of position or of joints the arm moves in the end, and `rotation_share` the same
    for a delta of rotation. A controller that adds each delta to the measured pose has a share below 1, since the next
    action replaces what the last had still to do. They are None until they have been measured.

    A spec may join several suites. `parts` then holds the spec of each, and `tasks` all of theirs, numbered anew.
    An episode still names its own suite and its task's index there: see `episode` and `task_of`.
    """

    simulator: str
    suite: str
    tasks: tuple[Task, ...]
    cameras: Mapping[str, tuple[int, int]]
    state: Mapping[str, int]
    action: ActionSpec
    protocol: Mapping[str, str] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    group: str = "sim"  # or "robot"
    parts: tuple[EnvSpec, ...] = ()
    state_frame: str | None = None
    share: float | None = field(default=None, compare=False)
    rotation_share: float | None = field(default=None, compare=False)

    @property
    def choice(self) -> str:
        """As it is typed, such as `sim=libero`."""
        return f"{self.group}={self.simulator}"

    def task(self, index: int) -> Task:
        return next(task for task in self.tasks if task.index == index)

    def episode(self, task: int, split: str, index: int, draw: int = 0) -> Episode:
        """An episode of the entry of `tasks` whose index is `task`."""
        for part in self.parts:
            if task < len(part.tasks):
                return Episode(part.suite, part.tasks[task].index, split, index, draw)
            task -= len(part.tasks)
        return Episode(self.suite, task, split, index, draw)

    def task_of(self, episode: Episode) -> Task:
        """The entry of `tasks` that `episode` plays."""
        first = 0
        for part in self.parts:
            if part.suite == episode.suite:
                return self.tasks[first + [task.index for task in part.tasks].index(episode.task)]
            first += len(part.tasks)
        if self.parts:
            raise ValueError(f"{episode} is of none of the suites {self.suite}.")
        return self.task(episode.task)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> EnvSpec:
        """The inverse of `dataclasses.asdict`, through JSON."""
        action = ActionSpec.from_dict(values["action"])
        if action.absolute and values["simulator"] == "gymnasium" and "rescaled" not in values["action"]:
            action = replace(action, rescaled=True)  # as in `Conventions.from_dict`
        parsed: dict[str, Any] = {
            "tasks": tuple(Task(**task) for task in values["tasks"]),
            "cameras": {role: tuple(size) for role, size in values["cameras"].items()},
            "action": action,
            "caveats": tuple(values["caveats"]),
            "parts": tuple(cls.from_dict(part) for part in values.get("parts", ())),
        }
        return cls(**{**values, **parsed})
