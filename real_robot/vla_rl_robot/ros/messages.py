"""Arrays and frames to and from ROS messages, whose fields have the same names in ROS 1 and ROS 2."""

from __future__ import annotations

import math
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vla_rl_robot.driver import OPEN_WIDTH, Frame

ROBOT_MODES = ("other", "idle", "move", "guiding", "reflex", "user_stopped", "automatic_error_recovery")
"""libfranka's, by number."""
_FIRST_JOINT = re.compile(r"((?:.*_)?(panda|fer|fr3)(?:v\d[\d_]*)?_joint)1")  # franka_description calls the Panda "fer"
_NORMALISED = "gripper_joint"  # of CRISP's adapter, on which 1 is open
_WIDEST = 0.2  # metres: more than any fingers on a Franka Hand

_RAW, _COMPRESSED = "sensor_msgs/Image", "sensor_msgs/CompressedImage"
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"


def xyz(vector: Any) -> np.ndarray:
    return np.array((vector.x, vector.y, vector.z))


def xyz_fields(path: str, values: Iterable[float]) -> dict[str, float]:
    """Return the fields of the vector, or the quaternion xyzw, at `path`."""
    return {f"{path}.{axis}": float(value) for axis, value in zip("xyzw", values)}


def pose_of(message: Any) -> np.ndarray:
    """Return the pose `[7]` of a PoseStamped."""
    return np.array((*xyz(message.pose.position), *xyz(message.pose.orientation), message.pose.orientation.w))


def pose_fields(pose: np.ndarray) -> dict[str, float]:
    return {**xyz_fields("pose.position", pose[:3]), **xyz_fields("pose.orientation", pose[3:])}


def twist_of(message: Any) -> np.ndarray:
    return np.concatenate((xyz(message.linear), xyz(message.angular)))


def wrench_of(message: Any) -> np.ndarray:
    """Return the force and torque `[2, 3]` of a WrenchStamped."""
    return np.array((xyz(message.wrench.force), xyz(message.wrench.torque)))


def find_arm(names: Sequence[str]) -> tuple[str, list[str]] | None:
    """Return the model and seven joint names of the one Franka among `names`, or None if all are fingers."""
    if names and all("finger" in name for name in names):
        return None
    found = [match for name in names if (match := _FIRST_JOINT.fullmatch(name))]
    if len(found) != 1:
        raise ValueError(f"its joints {list(names)} are not those of one Franka. Set robot.joint_names.")
    stem, model = found[0].groups()
    return "fr3" if model == "fr3" else "panda", [f"{stem}{number}" for number in range(1, 8)]


def joints_of(message: Any, names: Sequence[str]) -> np.ndarray | None:
    """Return a JointState's angles in the order of `names`. None if it has only fingers, which may share a topic."""
    angles = _positions(message)
    if all(name in angles for name in names):
        return np.array([angles[name] for name in names])
    if angles and all("finger" in name for name in angles):
        return None
    raise ValueError(f"it has the joints {list(angles)}, not {list(names)}. Set robot.joint_names.")


def width_of(message: Any) -> float | None:
    """Return the gripper's width from a JointState of two fingers, one, or the width. None if it has the arm's."""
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


def image_kind(topic: str) -> str:
    return _COMPRESSED if topic.endswith("/compressed") else _RAW


def frame_of(message: Any, stamp: float) -> Frame:
    data = bytes(message.data)
    if hasattr(message, "format"):
        if not data.startswith((_PNG, _JPEG)):
            raise ValueError(f"its {len(data)} bytes of {message.format!r} are neither JPEG nor PNG.")
        return Frame(stamp, data, "compressed")
    height, width, step = message.height, message.width, message.step
    if not (height and 0 < width <= step and len(data) >= height * step):
        raise ValueError(f"{len(data)} bytes in rows of {step} are no picture of {width}×{height} pixels.")
    return Frame(stamp, data, message.encoding, height, width, step)


def image_fields(topic: str, frame: Frame) -> dict[str, Any]:
    """Return the fields of an Image or CompressedImage for an rgb8 frame."""
    if image_kind(topic) == _COMPRESSED:
        return {"format": "png", "data": _png(frame)}
    return {name: getattr(frame, name) for name in ("height", "width", "encoding", "step", "data")}


def _positions(message: Any) -> dict[str, float]:
    if len(message.name) != len(message.position):
        raise ValueError(f"it has {len(message.name)} names and {len(message.position)} positions.")
    return dict(zip(message.name, message.position))


def _png(frame: Frame) -> bytes:
    starts = range(0, frame.height * frame.step, frame.step)
    rows = b"".join(b"\0" + frame.data[start : start + 3 * frame.width] for start in starts)  # 0: not filtered
    header = struct.pack(">2I5B", frame.width, frame.height, 8, 2, 0, 0, 0)  # 8 bits, RGB
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND"
    return _PNG + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
