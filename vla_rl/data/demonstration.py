"""What every format is read into: episodes whose numbers are in memory and whose pictures stay on disk."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from vla_rl.contracts import (
    AXIS_ANGLE,
    ActionSpec,
    Camera,
    Conventions,
    EnvSpec,
    Episode,
    InputError,
    Observation,
    Task,
    unknown,
)
from vla_rl.contracts.conventions import axis_angle, quaternion
from vla_rl.contracts.observation import contiguous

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
class Dataset:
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


NO_OUTCOME = "{} is not just 0 and 1, so it does not tell the outcome"

_FIXED_SIZES = {"eef_pos": 3, "eef_quat": 4, AXIS_ANGLE: 3}
_ROUNDING = 1e-6  # float32 can put a half turn this far on the wrong side of π
_COLUMN = re.compile(r"(?P<key>.+?)(\[((?P<index>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)\])?(?P<wxyz>:wxyz)?")
_SAME_RATE = 0.01  # as a share: 29.97 is 30


@dataclass(frozen=True)
class Column:
    """Some coordinates of a stored array, in the order in which they are wanted."""

    key: str
    size: int  # of the whole array
    coordinates: tuple[int, ...]


Columns = Sequence[Column]
"""They are joined side by side."""


def whole_column(key: str, widths: Mapping[str, int]) -> Columns:
    return [Column(key, widths[key], tuple(range(widths[key])))]


def width(columns: Columns) -> int:
    return sum(len(each.coordinates) for each in columns)


def joined(columns: Columns, read: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    """`[T, width]` of the episode `name`, where `read` gives an array `[T, n]` by its key."""
    parts = []
    for each in columns:
        if (values := read(each.key)).shape[1] != each.size:
            raise corrupt(name, f"{each.key} has shape {list(values.shape)}, not {each.size} numbers a step")
        parts.append(values.take(each.coordinates, axis=1))
    return np.concatenate(parts, axis=1)


def named_columns(conventions: Conventions, widths: Mapping[str, int], source: str) -> dict[str, Columns]:
    """What `conventions.columns` names, among the arrays of these `widths`. A whole `state` is left to the caller."""
    named: dict[str, Columns] = {}
    for name, texts in conventions.columns.items():
        if name not in (known := (*conventions.state, "state", "action", "success")):
            raise InputError(f"{unknown('entry of `columns`', name, known)} Or list it under `state` too.")
        where = f"columns.{name} in data.conventions"
        listed = texts if isinstance(texts, list | tuple) else [texts]
        named[name] = columns = [_column(str(text), where, widths, source) for text in listed]
        expected = 1 if name == "success" else _FIXED_SIZES.get(name, max(width(columns), 1))
        if width(columns) != expected:
            raise InputError(
                f"{where} takes {width(columns)} numbers from {source}, but it must take {expected}. "
                "Choose them as COLUMN[START:STOP]."
            )
    return named


def _column(text: str, where: str, widths: Mapping[str, int], source: str) -> Column:
    """`KEY`, `KEY[N]` or `KEY[START:STOP]`, and then `:wxyz` for a quaternion in that order."""
    if text in widths:
        return whole_column(text, widths)[0]
    if (found := _COLUMN.fullmatch(text)) is None or found["key"] not in widths:
        raise InputError(f"{where} names '{text}', but {source} has only {', '.join(widths)}. Name one of those.")
    size = widths[found["key"]]
    index, start, stop = (None if found[part] is None else int(found[part]) for part in ("index", "start", "stop"))
    if index is not None:
        start, stop = index, index + 1 or None
    chosen = tuple(range(size)[start:stop])
    if not chosen or max(abs(start or 0), abs(stop or 0)) > size:
        raise InputError(f"{where} names '{text}', but {found['key']} has {size} numbers. Choose within [0:{size}].")
    if found["wxyz"] and len(chosen) != 4:
        raise InputError(f"{where} names '{text}', which is {len(chosen)} numbers. A quaternion has 4.")
    return Column(found["key"], size, (*chosen[1:], chosen[0]) if found["wxyz"] else chosen)


def outcome(values: np.ndarray) -> bool | None:
    """Whether an episode's flags, or its sparse rewards, ever mark success. None if they are other numbers."""
    known = values[~np.isnan(values.astype(np.float64))]
    return bool(known.any()) if len(known) and np.isin(known, (0, 1)).all() else None


def at_rate(action: ActionSpec, stated: bool, found: float | None, source: str) -> tuple[ActionSpec, list[str]]:
    """`action` at the rate that was `found` in the data, unless the conventions have `stated` one. Also notes."""
    if found is None or abs(found - action.rate_hz) <= _SAME_RATE * found:
        return action, []
    if not stated:
        return replace(action, rate_hz=found), []
    return action, [
        f"{source} says {found:g} frames a second, and each is taken for one action at the {action.rate_hz:g} Hz of "
        "data.conventions. That is right for published LIBERO datasets, whose fps is not their control rate. "
        f"If this one was recorded at {found:g} Hz, give `rate_hz: {found:g}`, or the policy acts at the wrong pace."
    ]


def turned(frames: np.ndarray, camera: Camera) -> np.ndarray:
    """A view of `[..., H, W, 3]` with the camera's flips done or, which is the same, undone."""
    return frames[..., :: -1 if camera.upside_down else 1, :: -1 if camera.mirror else 1, :]


def divided(vector: Columns, fields: Sequence[str], given: Mapping[str, int], source: str) -> dict[str, Columns]:
    """The `fields` that make up a state vector. One of unknown size takes what is left."""
    total, sizes = width(vector), {name: given.get(name, _FIXED_SIZES.get(name, 0)) for name in fields}
    unsized = [name for name, size in sizes.items() if not size]
    if len(unsized) > 1:
        raise InputError(
            f"{source} does not say how its {total} state numbers divide between {' and '.join(unsized)}. "
            f"Give all but one size, as in data.state_sizes='{{{unsized[0]}: N}}'."
        )
    sizes |= dict.fromkeys(unsized, max(total - sum(sizes.values()), 1))
    if sum(sizes.values()) != total:
        raise InputError(
            f"The state of {source} has {total} numbers, which cannot be {', '.join(fields) or 'no field'}. "
            "Correct `state` in data.conventions, or name each field's numbers under `columns`."
        )
    numbers = iter([replace(each, coordinates=(n,)) for each in vector for n in each.coordinates])
    return {name: list(islice(numbers, size)) for name, size in sizes.items()}


def observed_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes` as an `EnvSpec` states them."""
    return dict(("eef_quat", 4) if name == AXIS_ANGLE else (name, size) for name, size in sizes.items())


def observed_state(fields: Mapping[str, np.ndarray], branch: str, name: str) -> dict[str, np.ndarray]:
    """The state from which `Conventions.state_vector` makes these `fields` again."""
    state = {field: each if each.dtype.kind == "f" else each.astype(np.float32) for field, each in fields.items()}
    if (stored := state.pop(AXIS_ANGLE, None)) is not None:
        with np.errstate(invalid="ignore"):  # `Demonstration.check` names what is not finite
            quat = quaternion(stored)
        if branch == "shortest":
            quat[(quat[:, 3] < 0) & (quat[:, 3] > -_ROUNDING), 3] = 0.0
        if (np.abs(axis_angle(quat, branch) - stored)[np.isfinite(quat).all(axis=1)] > 1e-4).any():
            raise InputError(
                f"{name} holds rotation vectors that `axis_angle: {branch}` never gives. "
                "Correct `axis_angle` or `state` in data.conventions."
            )
        state["eef_quat"] = quat
    return state


def require_action_size(action: ActionSpec, found: int, source: str) -> None:
    if found != action.size:
        raise InputError(
            f"The actions of {source} have {found} numbers, and data.conventions describes {action.size}. "
            "Give the conventions that the dataset was recorded with, or name its actions under `columns`."
        )
