"""From what a dataset stores under some `Conventions` back to an `Observation`'s frames and fields."""

from collections.abc import Mapping

import numpy as np

from vla_rl.contracts import ActionSpec, Camera, Conventions, InputError
from vla_rl.contracts.conventions import AXIS_ANGLE, axis_angle, quaternion

_FIXED_SIZES = {"eef_pos": 3, "eef_quat": 4, AXIS_ANGLE: 3}
_ROUNDING = 1e-6  # float32 can put a half turn this far on the wrong side of π


def turned(frames: np.ndarray, camera: Camera) -> np.ndarray:
    """A view of `[..., H, W, 3]` with the camera's flips done or, which is the same, undone."""
    return frames[..., :: -1 if camera.upside_down else 1, :: -1 if camera.mirror else 1, :]


def field_sizes(conventions: Conventions, total: int, given: Mapping[str, int], source: str) -> dict[str, int]:
    """How a state vector of `total` numbers divides. One field of unknown size takes what is left."""
    sizes = {name: given.get(name, _FIXED_SIZES.get(name, 0)) for name in conventions.state}
    unsized = [name for name, size in sizes.items() if not size]
    if len(unsized) > 1:
        raise InputError(
            f"{source} does not say how its {total} state numbers divide between {' and '.join(unsized)}. "
            f"Give all but one size, as in data.state_sizes='{{{unsized[0]}: N}}'."
        )
    sizes |= dict.fromkeys(unsized, max(total - sum(sizes.values()), 1))
    if sum(sizes.values()) != total:
        raise InputError(
            f"The state of {source} has {total} numbers, which cannot be {', '.join(conventions.state)}. "
            "Correct `state` in data.conventions."
        )
    return sizes


def observed_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes` as an `EnvSpec` states them."""
    return dict(("eef_quat", 4) if name == AXIS_ANGLE else (name, size) for name, size in sizes.items())


def split_state(vectors: np.ndarray, sizes: Mapping[str, int], branch: str, name: str) -> dict[str, np.ndarray]:
    """The fields from which `Conventions.state_vector` makes `vectors` again."""
    state = dict(zip(sizes, np.split(vectors, np.cumsum(list(sizes.values()))[:-1], axis=1), strict=True))
    if (stored := state.pop(AXIS_ANGLE, None)) is not None:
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
            "Give the conventions that the dataset was recorded with."
        )
