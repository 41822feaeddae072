"""An episode's identity, and what an environment offers, as data that a policy can be checked against."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vla_rl.contracts.action import ActionSpec
from vla_rl.contracts.errors import InputError

SPLITS = ("train", "val", "test")


def derive_seed(*parts: str | int) -> int:
    """Return a 64-bit seed that depends on `parts` alone, on every machine and in every process."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Episode:
    """An episode's identity. Its start state follows from `suite`, `task`, `split` and `index` alone.

    `task` is the index in the whole suite. Repeats of one start state differ in `draw`, and so in the policy's noise.
    """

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
    """A task, with its `index` in the whole suite. `test_states` counts its test starts, and is None if unlimited."""

    index: int
    name: str
    instruction: str
    max_steps: int
    test_states: int | None = None


@dataclass(frozen=True)
class EnvSpec:
    """An environment's chosen tasks, and the shapes and meanings of its observations and actions.

    Attributes:
        cameras: (height, width) by role, such as "scene" and "wrist".
        state: the size of each field, such as `eef_pos` (m), `eef_quat` (xyzw), `finger_pos` (m) and `joint_pos` (rad).
        protocol: whatever else a published score must state, such as the renderer.
        caveats: sentences that a run prints and its report shows.
        group: the section of the settings that describes this environment.
        parts: the spec of each suite, if several are joined. `tasks` then holds all of theirs, numbered anew. An
            episode still names its own suite and its task's index there: see `episode` and `task_of`.
        state_frame: the frame of `eef_pos`. It is "base" for the arm's base and a Franka Hand's tool centre, "world"
            for a simulator's own origin and grip site, and None if unknown.
        share: the fraction of a commanded delta of position or joints that the arm moves in the end, or None if not
            measured. It is below 1 where a controller adds each delta to the measured pose, since the next action
            replaces the rest of the last.
        rotation_share: the same for a delta of rotation.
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
        """The argument that chooses this environment, such as `sim=libero`."""
        return f"{self.group}={self.simulator}"

    def task(self, index: int) -> Task:
        return next(task for task in self.tasks if task.index == index)

    def episode(self, task: int, split: str, index: int, draw: int = 0) -> Episode:
        """Return an episode of the entry of `tasks` whose index is `task`."""
        for part in self.parts:
            if task < len(part.tasks):
                return Episode(part.suite, part.tasks[task].index, split, index, draw)
            task -= len(part.tasks)
        return Episode(self.suite, task, split, index, draw)

    def task_of(self, episode: Episode) -> Task:
        """Return the entry of `tasks` that `episode` plays."""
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


def joint_spec(specs: Sequence[EnvSpec]) -> EnvSpec:
    """Return one spec with the tasks of all `specs`, and the cameras and state that they share. Actions must agree."""
    first = specs[0]
    if len(specs) == 1:
        return first
    for spec in specs:
        if differences := first.action.differences(spec.action):
            listed = "; ".join(f"{name} is {ours} and {theirs}" for name, (ours, theirs) in differences.items())
            raise InputError(
                f"No one policy can act in both {first.suite} and {spec.suite}: the action's {listed}. "
                "Give them separate commands."
            )
    tasks = [task for spec in specs for task in spec.tasks]
    keys = dict.fromkeys(key for spec in specs for key in spec.protocol)
    return replace(
        first,
        suite="+".join(dict.fromkeys(spec.suite for spec in specs)),
        tasks=tuple(replace(task, index=index) for index, task in enumerate(tasks)),
        cameras={role: size for role, size in first.cameras.items() if all(s.cameras.get(role) == size for s in specs)},
        state={name: size for name, size in first.state.items() if all(s.state.get(name) == size for s in specs)},
        protocol={key: ", ".join(dict.fromkeys(s.protocol[key] for s in specs if key in s.protocol)) for key in keys},
        caveats=tuple(dict.fromkeys(caveat for spec in specs for caveat in spec.caveats)),
        parts=tuple(specs),
    )
