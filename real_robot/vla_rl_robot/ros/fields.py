"""Arrays to and from the fields of messages, which have the same names in ROS 1 and ROS 2."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vla_rl_robot.driver import OPEN_WIDTH

ROBOT_MODES = ("other", "idle", "move", "guiding", "reflex", "user_stopped", "automatic_error_recovery")
"""libfranka's, by number."""
_FIRST_JOINT = re.compile(r"((?:.*_)?(panda|fer|fr3)(?:v\d[\d_]*)?_joint)1")  # franka_description calls the Panda "fer"
_NORMALISED = "gripper_joint"  # of CRISP's adapter, on which 1 is open
_WIDEST = 0.2  # metres: more than any fingers on a Franka Hand


def xyz(vector: Any) -> np.ndarray:
    return np.array((vector.x, vector.y, vector.z))


def xyz_fields(path: str, values: Iterable[float]) -> dict[str, float]:
    """Of a vector, or of a quaternion xyzw."""
    return {f"{path}.{axis}": float(value) for axis, value in zip("xyzw", values)}


def pose_of(message: Any) -> np.ndarray:
    """`[7]` from a PoseStamped."""
    return np.array((*xyz(message.pose.position), *xyz(message.pose.orientation), message.pose.orientation.w))


def pose_fields(pose: np.ndarray) -> dict[str, float]:
    return {**xyz_fields("pose.position", pose[:3]), **xyz_fields("pose.orientation", pose[3:])}


def twist_of(message: Any) -> np.ndarray:
    return np.concatenate((xyz(message.linear), xyz(message.angular)))


def wrench_of(message: Any) -> np.ndarray:
    """`[2, 3]` from a WrenchStamped."""
    return np.array((xyz(message.wrench.force), xyz(message.wrench.torque)))


def find_arm(names: Sequence[str]) -> tuple[str, list[str]] | None:
    """The model and the seven joints of the one Franka among a JointState's names. None if they are of fingers."""
    if names and all("finger" in name for name in names):
        return None
    found = [match for name in names if (match := _FIRST_JOINT.fullmatch(name))]
    if len(found) != 1:
        raise ValueError(f"its joints {list(names)} are not those of one Franka. Set robot.joint_names.")
    stem, model = found[0].groups()
    return "fr3" if model == "fr3" else "panda", [f"{stem}{number}" for number in range(1, 8)]


def joints_of(message: Any, names: Sequence[str]) -> np.ndarray | None:
    """From a JointState. None if it has only fingers: a gripper may share the arm's topic."""
    angles = _positions(message)
    if all(name in angles for name in names):
        return np.array([angles[name] for name in names])
    if angles and all("finger" in name for name in angles):
        return None
    raise ValueError(f"it has the joints {list(angles)}, not {list(names)}. Set robot.joint_names.")


def width_of(message: Any) -> float | None:
    """From a JointState with two fingers, one that the other mimics, or the width alone. None if it has the arm's."""
    positions = _positions(message)
    fingers = [value for name, value in positions.items() if "finger" in name]
    if fingers:
        width = 2 * sum(fingers) / len(fingers)
    elif _NORMALISED in positions:
        width = OPEN_WIDTH * positions[_NORMALISED]
    elif len(positions) >= 7:
        return None
    else:
        width = sum(positions.values()) if positions else math.nan
    if not abs(width) <= _WIDEST:
        raise ValueError(f"the fingers are at {positions}, which is no width in metres. Check robot.fingers_topic.")
    return float(width)


def _positions(message: Any) -> dict[str, float]:
    if len(message.name) != len(message.position):
        raise ValueError(f"it has {len(message.name)} names and {len(message.position)} positions.")
    return dict(zip(message.name, message.position))
