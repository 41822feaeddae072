"""Which numbers a policy gives, and which the environment gets for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vla_rl.contracts import ActionSpec, InputError
from vla_rl_sims.mapping import action_spec, unknown_action

_SLACK = 1e-6  # a Box is float32


def describe_action(settings: Mapping[str, Any], rescale: bool | None, box: Any, rate_hz: float) -> ActionSpec:
    """Unless `rescale` says, a bounded Box is rescaled, but not for targets, nor where the settings give a range."""
    action = action_spec(settings, unknown_action(box.low.size, rate_hz))
    given = [action.low, action.high, *(end for part in action.parts for end in (part.low, part.high))]
    ranged = any(end is not None for end in given)
    low, high = (end.astype(np.float64).ravel() for end in (box.low, box.high))
    if rescale is None:
        rescale = box.is_bounded() and not ranged and not action.absolute
    if rescale and (ranged or not box.is_bounded()):
        cause = "sim.action gives `low` or `high`" if ranged else f"{box} is unbounded"
        raise InputError(f"sim.rescale=true takes actions from -1 to 1 for the Box's ends, but {cause}. Leave it out.")
    if rescale and (beyond := [end for ends in action.grippers.values() for end in ends if abs(end) > 1]):
        raise InputError(
            f"sim.action gives a gripper the value {beyond[0]:g}, but actions run from -1 to 1, which stand for the "
            "Box's ends. Set sim.rescale=false for actions in the Box's own units."
        )
    # A Box of -1 to 1 is often a placeholder: gym-aloha's takes joint targets beyond it.
    plain = (low == -1).all() and (high == 1).all()
    if rescale and (action.absolute or not plain):
        action = action.within(-np.ones_like(low), np.ones_like(high))
    elif not rescale and not plain:
        action = action.within(*action.limits_or(low, high))
    for index, ends in action.grippers.items():
        least, most = (limit[index] for limit in action.limits)
        if min(ends) < least - _SLACK or max(ends) > most + _SLACK:
            raise InputError(
                f"sim.action gives {action.names[index]} the ends {ends[0]:g} and {ends[1]:g}, but its range is "
                f"{least:g} to {most:g}. Correct them, or state a wider range as `low` and `high`."
            )
    return replace(action, rescaled=None if plain else bool(rescale))


def rescaled(actions: np.ndarray, box: Any) -> np.ndarray:
    """`[N, D]` in [-1, 1] as `[N, *box.shape]` within the box."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    scaled = (low + high) / 2 + actions.reshape(-1, *box.shape) * (high - low) / 2
    return np.clip(scaled, low, high).astype(box.dtype)


def for_box(actions: np.ndarray, action: ActionSpec, box: Any) -> np.ndarray:
    """A policy's `[N, D]` as the environment takes them. The zeros of idle slots may lie outside the limits."""
    if action.rescaled:
        return rescaled(actions, box)
    return action.clip(actions.astype(np.float64)).reshape(-1, *box.shape).astype(box.dtype)
