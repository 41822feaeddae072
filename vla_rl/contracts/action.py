"""What the numbers of an action mean, and how to convert them where two sides differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from vla_rl.contracts.errors import MAX_WIDTH, InputError, require, unknown
from vla_rl.contracts.observation import Array

_ROTATION_SIZES = {
    "axis_angle": 3,
    "euler_xyz": 3,
    "euler_zyx": 3,
    "quaternion_xyzw": 4,
    "quaternion_wxyz": 4,
    "rotation_6d": 6,
}
_CHOICES = {
    "space": ("cartesian", "joint", "other"),
    "kind": ("position", "rotation", "joints", "gripper", "other"),
    "mode": ("delta", "target_delta", "absolute", "velocity", "other"),
    "frame": ("base", "world", "tool", "camera", "none", "other"),
    "rotation": (*_ROTATION_SIZES, "none", "other"),
}
_PART_KEYS = {
    "position": ("mode", "frame", "unit"),
    "rotation": ("mode", "frame", "rotation", "unit"),
    "joints": ("mode", "unit"),
    "gripper": ("close", "open"),
    "other": ("mode", "frame", "unit"),
}
_LIBERO_GRIPPER = (1.0, -1.0)
_SLACK = 1e-4  # of a range, for rounding


@dataclass(frozen=True)
class ActionPart:
    """Adjacent coordinates of one kind, such as an arm's joints or a gripper. A None takes the `ActionSpec`'s value."""

    name: str
    kind: str  # position, rotation, joints, gripper or other
    size: int = 1
    mode: str | None = None
    frame: str | None = None
    rotation: str | None = None
    unit: float | None = None  # metres or radians that a value of 1 stands for; 0: not known
    close: float | None = None  # the value that closes a gripper
    open: float | None = None
    low: float | tuple[float | None, ...] | None = None  # see `ActionSpec`
    high: float | tuple[float | None, ...] | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.name, str) and bool(self.name.strip()), "An action part's name", self.name, "a word")
        prefix = f"action.parts.{self.name}"
        _check_size(self, prefix)
        _check_words(self, prefix, ["kind"])
        given = [key for key in ("mode", "frame", "rotation", "unit", "close", "open") if vars(self)[key] is not None]
        for key in given:
            if key not in _PART_KEYS[self.kind]:
                raise InputError(f"{prefix}.{key} has no meaning for a part of kind {self.kind}. Leave it out.")
        _check_words(self, prefix, [key for key in given if key in _CHOICES])
        _check_numbers(self, prefix, [key for key in given if key not in _CHOICES])
        if self.kind == "gripper" and (self.close is None or self.open is None or self.close == self.open):
            raise InputError(f"{prefix} is a gripper, so it needs two different values as `close` and `open`.")
        _check_ends(self, prefix)


@dataclass(frozen=True)
class ActionSpec:
    """The meaning of an action. The defaults are LIBERO's: (x, y, z, rx, ry, rz, gripper) in [-1, 1].

    Without `parts` it is one arm, and then a gripper unless `gripper_close` equals `gripper_open`. `layout` gives the
    parts in either case.

    `low` and `high` are one number, or one for each coordinate; an infinite end is kept as a None in a tuple. Where
    none is given, absolute targets are unbounded and all else runs from -1 to 1. A range is no part of the meaning.

    `rescaled` matters to an environment that stretches [-1, 1] over a range of its own. It is True for numbers that
    are to be stretched, False for those that are not, and None where either will do.
    """

    size: int = 7  # follows from `parts`, if there are any
    space: str = "cartesian"
    frame: str = "base"  # the axes of a Cartesian action
    mode: str = "delta"
    rotation: str = "axis_angle"
    metres_per_unit: float = 0.05  # 0: not known
    radians_per_unit: float = 0.5
    rate_hz: float = 20.0
    gripper_close: float = 1.0
    gripper_open: float = -1.0
    low: float | tuple[float | None, ...] | None = field(default=None, compare=False)
    high: float | tuple[float | None, ...] | None = field(default=None, compare=False)
    parts: tuple[ActionPart, ...] = ()
    rescaled: bool | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        _check_size(self, "action")
        _check_words(self, "action", ["space", "frame", "mode", "rotation"])
        numbers = ["metres_per_unit", "radians_per_unit", "rate_hz", "gripper_close", "gripper_open"]
        _check_numbers(self, "action", numbers)
        require(self.rate_hz > 0, "action.rate_hz", self.rate_hz, "positive")
        require(self.rescaled in (None, True, False), "action.rescaled", self.rescaled, "true, false or null")
        self._take_parts()
        _check_ends(self, "action")
        for name, low, high in zip(self.names, *self.limits):
            require(low <= high, f"action.low of {name}", float(low), f"at most its action.high, {high:g}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ActionSpec:
        """The inverse of `to_dict` and of `dataclasses.asdict`, through JSON."""
        if "parts" in values:
            return cls(**values)
        # A file without `parts` may hold any text as a word.
        words = {key: str(values[key]).strip().lower() for key in _CHOICES if key in values}
        known = {key: word if word in _CHOICES[key] else "other" for key, word in words.items()}
        return cls(**{**values, **known})

    def to_dict(self) -> dict[str, Any]:
        """Return the values to store. `low`, `high`, `parts` and `rescaled` appear only where they are needed."""
        ranged = bool(self.parts) or not np.array_equal(self.limits, replace(self, low=None, high=None).limits)
        needed = {
            "low": ranged and self.low is not None,
            "high": ranged and self.high is not None,
            "parts": bool(self.parts),
            "rescaled": self.absolute or self.rescaled is not None,
        }
        return {key: value for key, value in asdict(self).items() if needed.get(key, True)}

    @cached_property
    def layout(self) -> tuple[ActionPart, ...]:
        """The parts in order, each with every key that its kind has."""
        filled = []
        for part in self.parts or self._implied_parts():
            units = {"position": self.metres_per_unit, "other": 0.0}
            shared = {**vars(self), "unit": units.get(part.kind, self.radians_per_unit)}
            lacking = [key for key in _PART_KEYS[part.kind] if vars(part)[key] is None]
            whole = replace(part, **{key: shared[key] for key in lacking})
            if self.parts and "unit" in lacking and _has_assumed_unit(whole):
                whole = replace(whole, unit=0.0)
            filled.append(whole)
        return tuple(filled)

    @cached_property
    def coordinates(self) -> tuple[ActionPart, ...]:
        """The part that each coordinate belongs to."""
        return tuple(part for part in self.layout for _ in range(part.size))

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coordinate, such as `position.x`, `arm.3` and `gripper`."""
        names = []
        for part in self.layout:
            spatial = part.kind in ("position", "rotation") and part.size <= 3
            labels = "xyz"[: part.size] if spatial and part.rotation != "euler_zyx" else map(str, range(part.size))
            names += [part.name] if part.size == 1 else [f"{part.name}.{label}" for label in labels]
        return tuple(names)

    def indices(self, *kinds: str) -> list[int]:
        """Return the indices of the coordinates that belong to parts of these `kinds`."""
        return [index for index, part in enumerate(self.coordinates) if part.kind in kinds]

    @property
    def grippers(self) -> dict[int, tuple[float, float]]:
        """The (open, close) values of each gripper, by the index of its coordinate."""
        ends = enumerate((part.open, part.close) for part in self.coordinates)
        return {index: (opens, closes) for index, (opens, closes) in ends if opens is not None and closes is not None}

    @cached_property
    def absolute(self) -> bool:
        """Whether any coordinate is a target, for which zero does not mean rest."""
        return any(part.mode == "absolute" for part in self.layout)

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value `[D]` of each coordinate, which may be infinite."""
        ends = []
        for part in self.coordinates:
            # A gripper has no mode, and follows the arms.
            reach = math.inf if (part.mode == "absolute" if part.mode else self.absolute) else 1.0
            ends.append((-reach, reach, part.open or 0.0, part.close or 0.0))
        return self.limits_or(np.min(ends, axis=1), np.max(ends, axis=1))

    def limits_or(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the declared limits, filled in from `low` and `high` `[D]` where none is declared."""
        own_low, own_high = self._declared("low"), self._declared("high")
        return np.where(np.isnan(own_low), low, own_low), np.where(np.isnan(own_high), high, own_high)

    @property
    def scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle and half-width `[D]` of each range, which map it to [-1, 1]. They are 0 and 1 if unbounded."""
        low, high = self.limits
        finite = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(finite, low, -1.0), np.where(finite, high, 1.0)
        return (low + high) / 2, (high - low) / 2

    def clip(self, actions: Array) -> Array:
        """Return `actions` `[..., D]`, a float array or tensor, clipped to the limits."""
        low, high = self.limits
        return actions.clip(_like(low, actions), _like(high, actions))

    def demonstrated(self, actions: np.ndarray, source: str) -> ActionSpec:
        """Return this spec, fitted to the `actions` `[N, D]` that an environment was given in the dataset `source`.

        If they exceed a range that was only implied, the range is lifted. If they exceed a declared one, they are
        refused.
        """
        low, high = self.limits
        least, most = actions.min(axis=0), actions.max(axis=0)
        slack = _SLACK * self.scale[1]
        below, above = least < low - slack, most > high + slack
        free_low, free_high = np.isnan(self._declared("low")), np.isnan(self._declared("high"))
        for index in np.flatnonzero((below & ~free_low) | (above & ~free_high)):
            raise InputError(
                f"In {source}, {self.names[index]} of the action runs from {least[index]:g} to {most[index]:g}, but "
                f"its declared range is {low[index]:g} to {high[index]:g}. Correct `low` and `high` in the conventions."
            )
        spec = self if self.rescaled is not None else replace(self, rescaled=False)
        if not (below | above).any():
            return spec
        # One coordinate beyond 1 shows that the actions are not normalised, so no other is held to [-1, 1] either.
        return spec.within(*self.limits_or(np.full(self.size, -np.inf), np.full(self.size, np.inf)))

    def exceeds(self, other: ActionSpec) -> bool:
        """Return whether this declared range goes beyond one that `other` only implies, and would clip to."""
        low, high = self._declared("low"), self._declared("high")
        below = (low < other.limits[0]) & np.isnan(other._declared("low"))
        return bool((below | (high > other.limits[1]) & np.isnan(other._declared("high"))).any())

    def within(self, low: np.ndarray, high: np.ndarray) -> ActionSpec:
        """Return this spec with the limits `low` and `high` `[D]`."""
        parts = tuple(replace(part, low=None, high=None) for part in self.parts)
        return replace(self, parts=parts, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def differences(self, other: ActionSpec) -> dict[str, tuple[object, object]]:
        """Return (ours, theirs) for each key by which the same numbers would mean something else in `other`."""
        if self.size != other.size or not (self.parts or other.parts):
            used = self._keys_used() | other._keys_used()
            pairs = {f.name: (vars(self)[f.name], vars(other)[f.name]) for f in fields(self) if f.name in used}
        else:
            pairs = {"rate_hz": (self.rate_hz, other.rate_hz)}
            for ours, theirs in zip(self.coordinates, other.coordinates):
                keys = _PART_KEYS[ours.kind] if ours.kind == theirs.kind else ("kind",)
                found = {key: (vars(ours)[key], vars(theirs)[key]) for key in keys}
                pairs.update({f"{ours.name}.{key}": pair for key, pair in found.items() if pair[0] != pair[1]})
            if self._order_for(other) != list(range(self.size)):
                pairs["order"] = ([part.name for part in self.parts], [part.name for part in other.parts])
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def conversion(self, target: ActionSpec) -> Conversion | None:
        """Return the map from these actions to the same motion in `target`'s numbers, or None if none is exact.

        Grippers' ends, units and the order of named parts convert. Rates, modes, frames and forms of rotation do not.
        """
        if not self.differences(target):
            return Conversion()
        if (self.size, self.rate_hz) != (target.size, target.rate_hz):
            return None
        flat = not (self.parts or target.parts)
        if flat and self.indices("other") and self.differences(target).keys() - {"gripper_close", "gripper_open"}:
            return None  # nothing says which of the flat keys such a coordinate follows
        if (order := self._order_for(target)) is None:
            return None
        gains, offsets = [], []
        for index, source in enumerate(order):
            line = _affine_map(self.coordinates[source], target.coordinates[index])
            if line is None:
                return None
            gain, offset = line
            if gain != 1 and self.coordinates[source].mode not in (None, "absolute"):
                low, high = sorted(gain * end[source] for end in self.limits)
                if low < target.limits[0][index] - _SLACK or high > target.limits[1][index] + _SLACK:
                    return None  # a step that is clipped is not the same motion
            gains.append(gain)
            offsets.append(offset)
        return Conversion(tuple(order), tuple(gains), tuple(offsets))

    def _take_parts(self) -> None:
        require(isinstance(self.parts, (list, tuple)), "action.parts", self.parts, "a list")
        parts = tuple(part if isinstance(part, ActionPart) else _read_part(part) for part in self.parts)
        object.__setattr__(self, "parts", parts)
        if not parts:
            return
        names, size = [part.name for part in parts], sum(part.size for part in parts)
        require(len(set(names)) == len(names), "The list of action.parts", names, "free of repeated names")
        require(self.size in (size, ActionSpec.size), "action.size", self.size, f"{size}, the sum of its parts")
        if (self.gripper_close, self.gripper_open) not in (_LIBERO_GRIPPER, (0, 0)):
            raise InputError("With action.parts, each gripper has its own `close` and `open`. Leave out gripper_*.")
        for key, value in (("size", size), ("gripper_close", 0.0), ("gripper_open", 0.0)):
            object.__setattr__(self, key, value)
        for part in self.layout:
            wanted = _ROTATION_SIZES.get(str(part.rotation), part.size)
            require(part.size == wanted, f"action.parts.{part.name}.size", part.size, f"{wanted} for {part.rotation}")

    def _implied_parts(self) -> list[ActionPart]:
        ends = (self.gripper_close, self.gripper_open)
        turn = _ROTATION_SIZES.get(self.rotation, 0)
        # The default ends may never have been meant, so they count only where an arm leaves a coordinate over.
        spare = self.size > 3 and self.space != "other" and (self.space, self.size) != ("cartesian", 3 + turn)
        grips = ends[0] != ends[1] and (spare or ends != _LIBERO_GRIPPER)
        left = self.size - 1 if grips else self.size
        parts = []
        if self.space == "cartesian" and left:
            parts.append(ActionPart("position", "position", min(left, 3)))
            if 0 < turn <= left - 3:
                parts.append(ActionPart("rotation", "rotation", turn))
        elif self.space == "joint" and left:
            parts.append(ActionPart("arm", "joints", left))
        if rest := left - sum(part.size for part in parts):
            parts.append(ActionPart("other" if parts else "action", "other", rest))
        return [*parts, ActionPart("gripper", "gripper", close=ends[0], open=ends[1])] if grips else parts

    def _keys_used(self) -> set[str]:
        """Return the keys of a spec without `parts` that affect at least one coordinate."""
        by_kind = {
            "position": {"frame", "metres_per_unit"},
            "rotation": {"frame", "rotation", "radians_per_unit"},
            "joints": {"radians_per_unit"},
            "gripper": {"gripper_close", "gripper_open"},
            "other": {"frame", "rotation", "metres_per_unit", "radians_per_unit"},
        }
        if self.parts:
            return {"size", "rate_hz"}
        return {"size", "rate_hz", "space", "mode"}.union(*(by_kind[part.kind] for part in self.layout))

    def _declared(self, end: str) -> np.ndarray:
        """`low` or `high` of each coordinate, and NaN where neither its part nor the action gives it."""
        own = np.concatenate([_per_coordinate(vars(part)[end], part.size, end) for part in self.layout])
        return np.where(np.isnan(own), _per_coordinate(vars(self)[end], self.size, end), own)

    def _order_for(self, target: ActionSpec) -> list[int] | None:
        """Return our index for each of `target`'s coordinates: by name if both have the same parts, else by place.

        It is None if only some names agree, and those are in other places, since the arms might be swapped.
        """
        places = {name: index for index, name in enumerate(self.names)} if self.parts and target.parts else {}
        order = [places.get(name, index) for index, name in enumerate(target.names)]
        return order if places.keys() == set(target.names) or order == list(range(self.size)) else None


@dataclass(frozen=True)
class Conversion:
    """`converted[i] = gains[i] * action[order[i]] + offsets[i]`, for arrays and tensors. Empty: nothing changes."""

    order: tuple[int, ...] = ()
    gains: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()

    def __call__(self, actions: Array) -> Array:
        if not self.order:
            return actions
        return actions[..., list(self.order)] * _like(self.gains, actions) + _like(self.offsets, actions)

    @property
    def inverse(self) -> Conversion:
        order = [self.order.index(index) for index in range(len(self.order))]
        gains = tuple(1 / self.gains[index] for index in order)
        return Conversion(tuple(order), gains, tuple(-self.offsets[index] / self.gains[index] for index in order))


def _affine_map(ours: Any, theirs: Any) -> tuple[float, float] | None:
    """Return the gain and offset between the coordinates of two parts of a `layout`, or None if there are none."""
    if any(vars(ours)[key] != vars(theirs)[key] for key in ("kind", "mode", "frame", "rotation")):
        return None
    if ours.kind == "gripper":
        gain = (theirs.close - theirs.open) / (ours.close - ours.open)
        return gain, theirs.open - gain * ours.open
    if ours.unit == theirs.unit:
        return 1.0, 0.0
    if _has_assumed_unit(ours) or _has_assumed_unit(theirs):
        return None
    in_angles = ours.kind != "rotation" or ours.size == 3
    return (ours.unit / theirs.unit, 0.0) if ours.unit and theirs.unit and in_angles else None


def _has_assumed_unit(part: ActionPart) -> bool:
    """Return whether joints or targets have the default unit, which holds only for LIBERO's Cartesian steps."""
    default = ActionSpec.metres_per_unit if part.kind == "position" else ActionSpec.radians_per_unit
    return part.unit == default and part.kind != "other" and (part.kind == "joints" or part.mode == "absolute")


def _like(values: Any, array: Array) -> Array:
    return np.asarray(values, array.dtype) if isinstance(array, np.ndarray) else array.new_tensor(values)


def _read_part(values: Any) -> ActionPart:
    keys = [each.name for each in fields(ActionPart)]
    whole = isinstance(values, Mapping) and "name" in values and "kind" in values
    require(whole, "An entry of action.parts", values, "a table with `name` and `kind`")
    for key in values:
        if key not in keys:
            raise unknown("key of an action part", key, keys)
    return ActionPart(**values)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def _check_size(owner: Any, prefix: str) -> None:
    fits = _is_number(owner.size) and isinstance(owner.size, Integral) and 1 <= int(owner.size) <= MAX_WIDTH
    require(fits, f"{prefix}.size", owner.size, f"a whole number from 1 to {MAX_WIDTH}")
    object.__setattr__(owner, "size", int(owner.size))


def _check_words(owner: Any, prefix: str, keys: list[str]) -> None:
    for key in keys:
        if vars(owner)[key] not in _CHOICES[key]:
            raise unknown(f"{prefix}.{key}", vars(owner)[key], _CHOICES[key])


def _check_numbers(owner: Any, prefix: str, keys: list[str]) -> None:
    for key in keys:
        value = vars(owner)[key]
        require(_is_number(value) and math.isfinite(value), f"{prefix}.{key}", value, "a number")
        object.__setattr__(owner, key, value.item() if isinstance(value, np.generic) else value)


def _check_ends(owner: Any, prefix: str) -> None:
    """Check `low` and `high`, and store each as a tuple in which None is infinite, so that JSON can hold it."""
    for key, far in (("low", -math.inf), ("high", math.inf)):
        given = vars(owner)[key]
        if given is None:
            continue
        ends = list(given) if isinstance(given, (list, tuple, np.ndarray)) else [given]
        fits = len(ends) in (1, owner.size) and all(end is None or (_is_number(end) and end != -far) for end in ends)
        require(fits, f"{prefix}.{key}", given, f"a number, or a list of {owner.size}")
        object.__setattr__(owner, key, tuple(None if end in (None, far) else float(end) for end in ends))


def _per_coordinate(ends: Any, size: int, key: str) -> np.ndarray:
    far = -math.inf if key == "low" else math.inf
    return np.full(size, math.nan if ends is None else [far if end is None else end for end in ends])
