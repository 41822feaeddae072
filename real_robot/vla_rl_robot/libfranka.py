"""libfranka's conventions, which all drivers share. Its transforms are 4×4 matrices, stored column by column."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

import numpy as np

from vla_rl_robot.safety.config import ARMS
from vla_rl_robot.safety.geometry import length, rotate


def wrench_on_tool(
    tool: np.ndarray, stiffness_frame: np.ndarray, wrench: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the external force `[3]` and torque `[3]` on the tool, on the base's axes and about the tool's origin.

    The arguments are libfranka's O_T_EE `[4, 4]`, EE_T_K `[4, 4]` and K_F_ext_hat_K `[6]`, which is what the arm
    exerts. O_F_ext_hat_K is not used, since sources differ on the point that its torque is about.
    """
    axes = tool[:3, :3] @ stiffness_frame[:3, :3]
    force, torque = -np.reshape(wrench, (2, 3)) @ axes.T
    return force, torque + np.cross(tool[:3, :3] @ stiffness_frame[:3, 3], force)


def described_arm(urdf: str) -> str | None:
    """Return the key in `ARMS` of the arm that a URDF describes, judged by its sixth joint's range, or None."""
    try:
        joints = [
            each for each in ElementTree.fromstring(urdf).findall("joint") if each.get("name", "")[-6:] == "joint6"
        ]
        lowest = [float(limit.attrib["lower"]) for joint in joints for limit in joint.findall("limit")]
    except (ElementTree.ParseError, KeyError, ValueError):
        return None
    # The Panda's and the FR3's are 0.56 rad apart, and the FR3's has changed by 0.1 rad between versions.
    found = {name for name, arm in ARMS.items() for each in lowest if abs(arm.low[5] - each) < 0.2}
    return found.pop() if len(found) == 1 else None


def wrong_arm(source: str, found: str, configured: str) -> str:
    """Return the message for an arm that `source` shows to differ from `robot.safety.arm`."""
    return (
        f"By {source} the arm is '{found}', but robot.safety.arm is '{configured}', whose joint limits differ. "
        f"Set robot.safety.arm={found}."
    )


def transform_from_pose(pose: np.ndarray) -> list[float]:
    columns = np.eye(4)
    columns[:3, :3], columns[3, :3] = [rotate(pose[3:], axis) for axis in np.eye(3)], pose[:3]
    return columns.ravel().tolist()


def matrix_from_transform(transform: Sequence[float]) -> np.ndarray:
    return np.reshape(transform, (4, 4)).T


def pose_from_transform(transform: Sequence[float]) -> np.ndarray:
    """Return the pose `[7]`. A matrix that is no rigid transform gives NaN, which the safety layer refuses."""
    matrix = matrix_from_transform(transform)
    turn = matrix[:3, :3]
    if not (np.abs(turn @ turn.T - np.eye(3)).max() < 0.01 and np.linalg.det(turn) > 0):
        return np.full(7, np.nan)
    # Each row of 4 q qᵀ is a multiple of q. The longest loses the least to rounding.
    outer, trace = np.empty((4, 4)), np.trace(turn)
    outer[:3, :3] = turn + turn.T + (1 - trace) * np.eye(3)
    outer[3] = outer[:, 3] = *(turn - turn.T)[(2, 0, 1), (1, 2, 0)], 1 + trace
    row = outer[outer.diagonal().argmax()]
    return np.concatenate((matrix[:3, 3], row / length(row)))
