"""libfranka's conventions, which every driver of a real arm meets."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

import numpy as np

from vla_rl_robot.safety.arms import ARMS


def wrench_on_tool(
    tool: np.ndarray, stiffness_frame: np.ndarray, wrench: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The surroundings' force `[3]` and torque `[3]` on the tool, on the base's axes and about the tool's origin.

    The arguments are libfranka's O_T_EE `[4, 4]`, EE_T_K `[4, 4]` and K_F_ext_hat_K `[6]`, which is what the arm
    exerts. O_F_ext_hat_K is not used, since sources differ on the point that its torque is about.
    """
    axes = tool[:3, :3] @ stiffness_frame[:3, :3]
    force, torque = -np.reshape(wrench, (2, 3)) @ axes.T
    return force, torque + np.cross(tool[:3, :3] @ stiffness_frame[:3, 3], force)


def described_arm(urdf: str) -> str | None:
    """The arm that a URDF describes, as a key of ARMS. Names can be anything, so the sixth joint's range decides."""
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
    return (
        f"By {source} the arm is '{found}', but robot.safety.arm is '{configured}', whose joint limits differ. "
        f"Set robot.safety.arm={found}."
    )
