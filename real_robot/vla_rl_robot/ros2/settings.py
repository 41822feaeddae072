"""The settings of `robot=franka_ros2`. The defaults are CRISP's and franka_ros2's topics."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

from vla_rl.contracts import InputError, require
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.safety import Space

BROADCASTER = "franka_robot_state_broadcaster"


@dataclass
class Ros2Settings(RosSettings):
    _name: ClassVar[str] = "franka_ros2"
    reflex_reports: ClassVar[tuple[str, ...]] = ("silent", "frozen", "mode")

    base_frame: str = "base"
    target_topic: str = "/target_pose"
    joint_target_topic: str = "/target_joint"  # JointState
    pose_topic: str = "/current_pose"  # PoseStamped
    joints_topic: str = "/joint_states"  # JointState
    joint_names: Any = None  # null: those of the one Franka in joints_topic
    wrench_topic: str | None = f"/{BROADCASTER}/external_wrench_in_stiffness_frame"  # WrenchStamped
    wrench_frame: str | None = None  # "tool" or "base": its axes and origin; null: "base" for a topic named so
    wrench_sign: int = -1  # -1 if it is what the arm exerts, as libfranka's is; 1 if it acts on the tool
    state_topic: str | None = f"/{BROADCASTER}/robot_state"  # FrankaRobotState, for reflexes
    gripper_topic: str | None = None  # Float64MultiArray, 1 open and 0 closed, in place of the two actions
    recovery_action: str = "/action_server/error_recovery"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (names := self.joint_names) is not None:
            texts = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
            require(texts and len(set(names)) == len(names) == 7, "robot.joint_names", names, "seven different names")
        if self.wrench_topic is None and not self.safety.waive_force_limit:
            raise InputError(
                "robot.wrench_topic is null, so no force is measured. Name a WrenchStamped topic, or set "
                "robot.safety.waive_force_limit=true."
            )
        frame = self.wrench_frame
        require(frame in (None, "tool", "base"), "robot.wrench_frame", frame, "tool, base or null")
        require(self.wrench_sign in (-1, 1), "robot.wrench_sign", self.wrench_sign, "-1 or 1")

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.wrench_topic is None:
            unused.update(dict.fromkeys(("wrench_frame", "wrench_sign"), "robot.wrench_topic is null"))
        if self.gripper_topic is not None:
            keys = "move_action", "grasp_action", "gripper.speed", "gripper.force"
            unused.update(dict.fromkeys(keys, "the controller behind robot.gripper_topic moves the fingers"))
        return unused

    @property
    def takes_poses(self) -> bool:
        return self.action.commanded is Space.POSE

    @property
    def commanded_topic(self) -> str:
        return self.target_topic if self.takes_poses else self.joint_target_topic

    @property
    def controller_name(self) -> str:
        return self.controller or f"{'cartesian' if self.takes_poses else 'joint'}_impedance_controller"

    @property
    def wrench_in_base(self) -> bool:
        if self.wrench_frame is None:
            return (self.wrench_topic or "").endswith("base_frame")
        return self.wrench_frame == "base"

    @property
    def managed(self) -> bool:
        """Whether a controller_manager is used. A rehearsal has none if its messages are not installed."""
        return self.controller_manager is not None and (not self.virtual or installed("controller_manager_msgs"))

    def _state_advice(self) -> str:
        topics = self._named("pose_topic", "joints_topic", "wrench_topic", "state_topic")
        return (
            f"Check that {topics} are published in this ROS_DOMAIN_ID. If the launch file has a namespace, as "
            "franka_ros2's NS_1, set robot.namespace."
        )


def installed(package: str) -> bool:
    return find_spec(package) is not None
