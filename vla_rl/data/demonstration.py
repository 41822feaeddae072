"""What every format is read into: episodes whose numbers are in memory and whose pictures stay on disk."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vla_rl.contracts import Conventions, EnvSpec, Episode, InputError, Observation, Task
from vla_rl.contracts.arrays import contiguous

Frames = Callable[[range], Iterator[np.ndarray]]
"""Opens one camera's pictures at consecutive times of one episode. Several threads may call it at once.

They are upright, unmirrored uint8 `[H, W, 3]`, and may be reversed views of what is stored.
"""

_EDGE_STEPS = 2  # that a converter may leave empty, where it shifts a column or takes its differences


class Unusable(InputError):
    """Some `episodes` cannot be read. Among enough good ones, they are left out."""

    def __init__(self, finding: str, advice: str = "", episodes: int = 1) -> None:
        super().__init__(f"{finding}. {advice}" if advice else finding)
        self.finding, self.advice, self.episodes = finding, advice, episodes


@dataclass(frozen=True)
class Demonstration:
    """`actions[t]` `[T, D]` was taken after seeing row t of `unseen`, and frame t of each camera."""

    name: str  # for people: the file, and the place in it
    unseen: Observation  # state and instructions, without images
    actions: np.ndarray
    cameras: Mapping[str, Frames]
    success: bool | None = None  # whether it ended in success; None: the source does not say
    episode: Episode | None = None  # the start state, where `collect` recorded it
    intervened: np.ndarray | None = None  # bool [T]: the actions that a person chose; None: the source does not say
    after: Observation | None = None  # like `unseen`, one row: what followed the last action, and is frame T
    notes: tuple[str, ...] = ()  # what the reader assumed or changed, each to follow "In 3 episodes of PATH,"
    dataset: str = ""  # the path that it was read from

    def __len__(self) -> int:
        return len(self.actions)

    def moments(self, to_end: bool = False) -> Iterator[Observation]:
        """The observation before each action, as a batch of one. Pictures are decoded as they are needed.

        `to_end` adds the one after the last action, if that was recorded.
        """
        unseen = Observation.concat([self.unseen, self.after]) if to_end and self.after else self.unseen
        streams = {role: frames(range(len(unseen))) for role, frames in self.cameras.items()}
        for time in range(len(unseen)):
            images = {}
            for role, stream in streams.items():
                if (frame := next(stream, None)) is None:
                    raise corrupt(self.name, f"its {role} camera has {time} frames for {len(self)} actions")
                images[role] = contiguous(frame[None])
            yield replace(unseen.take([time]), images=images)

    def with_history(self, history: int, to_end: bool = False) -> Iterator[Observation]:
        """`moments`, each with the past that a policy of this `history` sees."""
        earlier: deque[Observation] = deque(maxlen=history - 1)
        for time, observation in enumerate(self.moments(to_end)):
            if time == 0:
                earlier.extend([observation] * (history - 1))
            yield replace(observation, earlier=tuple(earlier))
            earlier.append(observation)

    def observations(self) -> Observation:
        """The whole episode, with time as the batch axis."""
        return Observation.concat(list(self.moments()))

    def with_state(self, fields: Collection[str]) -> "Demonstration":
        """Without its other state fields."""

        def narrowed(rows: Observation) -> Observation:
            return replace(rows, state={field: rows.state[field] for field in fields})

        return replace(self, unseen=narrowed(self.unseen), after=self.after and narrowed(self.after))

    def trimmed(self) -> "Demonstration":
        """Without the few first and last steps whose numbers are not finite."""
        arrays = (self.actions, *self.unseen.state.values())
        whole = np.flatnonzero(np.logical_and.reduce([np.isfinite(each).all(axis=1) for each in arrays]))
        if self.after or not len(whole):
            return self
        start, stop = int(whole[0]), int(whole[-1]) + 1
        if not 0 < max(start, len(self) - stop) <= _EDGE_STEPS:
            return self

        def later(frames: Frames) -> Frames:
            return lambda times: frames(range(start + times.start, start + times.stop))

        return replace(
            self,
            unseen=self.unseen.take(range(start, stop)),
            actions=self.actions[start:stop],
            cameras={role: later(frames) for role, frames in self.cameras.items()},
            intervened=None if self.intervened is None else self.intervened[start:stop],
            notes=(*self.notes, "a first or last step holds numbers that are not finite, and is left out"),
        )

    def check(self, spec: EnvSpec) -> None:
        """Refuse numbers that are not finite, or not as many as `spec` and the actions call for."""
        if not len(self):
            raise corrupt(self.name, "it has no action")
        arrays = {"actions": self.actions, **self.unseen.state}
        for name, size in {"actions": spec.action.size, **spec.state}.items():
            if arrays[name].shape != (len(self), size):
                raise corrupt(self.name, f"{name} has shape {list(arrays[name].shape)}, not {[len(self), size]}")
            if not (finite := np.isfinite(arrays[name]).all(axis=1)).all():
                raise corrupt(self.name, f"{name} is not finite at step {finite.argmin()}")
        if self.after and not all(np.isfinite(values).all() for values in self.after.state.values()):
            raise corrupt(self.name, "its last state is not finite")


@dataclass(frozen=True)
class Source:
    """A dataset's table of contents. Only the episodes that are chosen from it are read."""

    spec: EnvSpec
    episodes: Sequence[tuple[Task, Callable[[], Demonstration]]]
    notes: tuple[str, ...] = ()  # what the reader assumed or changed
    conventions: Conventions | None = None  # how it stores frames and state, if that was stated
    lost: Sequence[Unusable] = ()  # what it should hold besides `episodes`
    used: Collection[str] = ()  # which of the keys `conventions`, `state_sizes` and `split` apply to it
    ours: bool = False  # whether vla-rl recorded it, so that its spec is the environment's own
    outcomes_optional: bool = False  # whether its format has a column of outcomes that writers often leave false


def corrupt(name: str, cause: object) -> Unusable:
    return Unusable(f"{name} is corrupt: {cause}", "Copy or download it again, or remove that episode.")
