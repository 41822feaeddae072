"""What every dataset format is read into: episodes whose numbers are in memory and whose images stay on disk."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from vla_rl.contracts import (
    Camera,
    Conventions,
    EnvSpec,
    Episode,
    InputError,
    Observation,
    Task,
)
from vla_rl.contracts.observation import contiguous

Frames = Callable[[range], Iterator[np.ndarray]]
"""Decodes one camera's frames for a range of an episode's steps. Several threads may call it at once.

The frames are upright, unmirrored uint8 `[H, W, 3]`, and may be reversed views of what is stored.
"""

Actor = Literal["policy", "expert", "person"]
"""Who chooses an action. The expert is a simulator's script."""

_BY_STEP = ("actions", "intervened", "proposed", "chunk_starts", "rewards", "env_rewards")
_EDGE_STEPS = 2  # at each end that a converter may leave empty, when it shifts a column or takes its differences


class UnusableData(InputError):
    """So many `episodes` cannot be read. They are left out if enough good ones remain, and refused otherwise."""

    def __init__(self, finding: str, advice: str = "", episodes: int = 1) -> None:
        super().__init__(f"{finding}. {advice}" if advice else finding)
        self.finding, self.advice, self.episodes = finding, advice, episodes


@dataclass(frozen=True)
class Demonstration:
    """One stored episode of T actions, successful or not. `len()` gives T.

    `actions[t]` was taken after seeing row t of `low_dim` and frame t of each camera. Images are decoded only when
    observations are asked for, and a damaged one then raises an `InputError`. A field is None where the source does
    not say.
    """

    name: str  # for messages: the file, and the episode's place in it
    low_dim: Observation  # T rows of state and instructions, without images
    actions: np.ndarray  # [T, D], in the units of the dataset's `spec.action`
    cameras: Mapping[str, Frames]  # by role
    success: bool | None = None  # whether it ended in success
    episode: Episode | None = None  # its start state, if vla-rl recorded it
    intervened: np.ndarray | None = None  # bool [T]: the actions that a person chose
    final_low_dim: Observation | None = None  # the row after the last action, if recorded; its images are frame T
    notes: tuple[str, ...] = ()  # what the reader assumed or changed, each to follow "In 3 episodes of PATH,"
    dataset: str = ""  # the path that it was read from
    actor: Actor | None = None  # who played it, apart from the actions where a person `intervened`
    version: int | None = None  # how many iterations of its run the policy had learnt from
    proposed: np.ndarray | None = None  # [T, D]: the actor's own actions, before any clipping, limit or takeover
    chunk_starts: np.ndarray | None = None  # bool [T]: where the actor looked, and chose a new chunk
    rewards: np.ndarray | None = None  # [T]: what the run that played it learnt from
    env_rewards: np.ndarray | None = None  # [T]: the simulator's own numbers
    terminated: bool | None = None  # true: it ended for good; false: it was truncated, and so has a future
    diverged: bool | None = None  # whether the physics broke down, so that its last observation means nothing
    earlier: "Demonstration | None" = None  # if this is a part of an episode: the steps before it

    @classmethod
    def in_memory(cls, name: str, seen: Observation, actions: np.ndarray, **fields: Any) -> "Demonstration":
        """Return the episode of T `actions`. `seen` has T rows on the host, or T + 1 with the last observation."""
        steps, numbers = len(actions), replace(seen, images={})

        def stored(frames: np.ndarray) -> Frames:
            return lambda times: iter(frames[times.start : times.stop])

        final = numbers.take([steps]) if len(seen) > steps else None
        cameras = {role: stored(frames) for role, frames in seen.images.items()}
        return cls(name, numbers.take(range(min(steps, len(seen)))), actions, cameras, final_low_dim=final, **fields)

    @property
    def actors(self) -> np.ndarray | None:
        """`[T]`: the `Actor` of each action."""
        if self.intervened is None:
            return None if self.actor is None else np.full(len(self), self.actor)
        return np.where(self.intervened, "person", self.actor or "policy")

    def __len__(self) -> int:
        return len(self.actions)

    def iter_observations(self, include_final: bool = False) -> Iterator[Observation]:
        """Yield the observation before each action as a batch of one, decoding its images on the way.

        `include_final` adds the observation after the last action, if that was recorded.
        """
        low_dim = (
            Observation.concat([self.low_dim, self.final_low_dim])
            if include_final and self.final_low_dim
            else self.low_dim
        )
        streams = {role: frames(range(len(low_dim))) for role, frames in self.cameras.items()}
        for time in range(len(low_dim)):
            images = {}
            for role, stream in streams.items():
                if (frame := next(stream, None)) is None:
                    raise corrupt(self.name, f"its {role} camera has {time} frames for {len(self)} actions")
                images[role] = contiguous(frame[None])
            yield replace(low_dim.take([time]), images=images)

    def with_history(self, history: int, include_final: bool = False) -> Iterator[Observation]:
        """Like `iter_observations`, with the `history - 1` previous observations in each one's `earlier`.

        The first observation stands in for those before the episode began.
        """
        earlier: deque[Observation] = deque(maxlen=history - 1)
        if (past := self.earlier) is not None and history > 1:
            earlier.extend(past.part(max(len(past) - history + 1, 0), len(past)).iter_observations())
        for observation in self.iter_observations(include_final):
            while len(earlier) < history - 1:
                earlier.appendleft(earlier[0] if earlier else observation)
            yield replace(observation, earlier=tuple(earlier))
            earlier.append(observation)

    def observations(self, include_final: bool = False) -> Observation:
        """Return all of `iter_observations` at once, with time as the batch axis."""
        return Observation.concat(list(self.iter_observations(include_final)))

    def part(self, start: int, stop: int) -> "Demonstration":
        """Return the steps from `start` to `stop`. A part that stops early is truncated, and is no success."""

        def shifted(frames: Frames) -> Frames:
            return lambda times: frames(range(start + times.start, start + times.stop))

        changes = {name: values[start:stop] for name in _BY_STEP if (values := getattr(self, name)) is not None}
        if stop < len(self):
            changes |= dict.fromkeys(("success", "terminated", "diverged"), False)
            changes["final_low_dim"] = self.low_dim.take([stop])
        cameras = {role: shifted(frames) for role, frames in self.cameras.items()}
        return replace(self, low_dim=self.low_dim.take(range(start, stop)), cameras=cameras, **changes)

    def parts_by(self, wanted: Collection[str]) -> list["Demonstration"]:
        """Return each stretch of actions that the `wanted` actors chose. One that a takeover ends has failed."""
        if (actors := self.actors) is None or (chosen := np.isin(actors, list(wanted))).all():
            return [self]
        parts = []
        for start, stop in np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist():
            part = replace(self.part(start, stop), earlier=self.part(0, start) if start else None)
            if stop < len(self) and actors[stop] == "person":
                part = replace(part, terminated=True)
            parts.append(replace(part, actor="person") if (actors[start:stop] == "person").all() else part)
        return parts

    def converted(self, convert: Callable[[np.ndarray], np.ndarray]) -> "Demonstration":
        """Return a copy whose executed and proposed actions have gone through `convert`."""
        proposed = None if self.proposed is None else convert(self.proposed)
        return replace(self, actions=convert(self.actions), proposed=proposed)

    def with_state(self, fields: Collection[str]) -> "Demonstration":
        """Return a copy that has only these state `fields`."""

        def narrowed(rows: Observation) -> Observation:
            return replace(rows, state={field: rows.state[field] for field in fields})

        return replace(
            self, low_dim=narrowed(self.low_dim), final_low_dim=self.final_low_dim and narrowed(self.final_low_dim)
        )

    def trimmed(self) -> "Demonstration":
        """Return it without a few first and last steps whose numbers are not finite."""
        arrays = (self.actions, *self.low_dim.state.values())
        finite = np.flatnonzero(np.logical_and.reduce([np.isfinite(each).all(axis=1) for each in arrays]))
        if self.final_low_dim or not len(finite):
            return self
        start, stop = int(finite[0]), int(finite[-1]) + 1
        if not 0 < max(start, len(self) - stop) <= _EDGE_STEPS:
            return self
        notes = (*self.notes, "a first or last step holds numbers that are not finite, and is left out")
        ending = {name: getattr(self, name) for name in ("success", "terminated", "diverged", "final_low_dim")}
        return replace(self.part(start, stop), notes=notes, **ending)

    def check(self, spec: EnvSpec) -> None:
        """Raise `UnusableData` for numbers that are not finite, or whose shapes do not fit `spec` and the actions."""
        if not len(self):
            raise corrupt(self.name, "it has no action")
        arrays = {"actions": self.actions, **self.low_dim.state}
        for name, size in {"actions": spec.action.size, **spec.state}.items():
            if arrays[name].shape != (len(self), size):
                raise corrupt(self.name, f"{name} has shape {list(arrays[name].shape)}, not {[len(self), size]}")
            if not (finite := np.isfinite(arrays[name]).all(axis=1)).all():
                raise corrupt(self.name, f"{name} is not finite at step {finite.argmin()}")
        if self.final_low_dim and not all(np.isfinite(values).all() for values in self.final_low_dim.state.values()):
            raise corrupt(self.name, "its last state is not finite")


@dataclass(frozen=True)
class DatasetIndex:
    """A dataset's table of contents. Only the episodes that are chosen from it are read."""

    spec: EnvSpec
    episodes: Sequence[tuple[Task, Callable[[], Demonstration]]]  # each one's task, and a function that reads it
    notes: tuple[str, ...] = ()  # what the reader assumed or changed
    conventions: Conventions | None = None  # how it stores frames and state, if that was stated
    lost: Sequence[UnusableData] = ()  # the episodes that it should hold besides `episodes`
    used_keys: Collection[str] = ()  # which of `data.conventions`, `data.state_sizes` and `data.split` apply to it
    recorded_by_vla_rl: bool = False  # if so, its spec is the environment's own
    held_out: int = 0  # how many `val` and `test` episodes it has, which `episodes` leaves out by default
    outcomes_optional: bool = False  # whether its format has a success column that writers often leave false


def corrupt(name: str, cause: object) -> UnusableData:
    """Return the error for a damaged episode or file."""
    return UnusableData(f"{name} is corrupt: {cause}", "Copy or download it again, or remove that episode.")


def flip_frames(frames: np.ndarray, camera: Camera) -> np.ndarray:
    """Return a view of `[..., H, W, 3]` with the camera's flips applied. Applying them again undoes them."""
    return frames[..., :: -1 if camera.upside_down else 1, :: -1 if camera.mirror else 1, :]
