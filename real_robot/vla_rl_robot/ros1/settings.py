"""The settings of `robot=franka_ros1`. The defaults are SERL's topics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from vla_rl_robot.ros.settings import RosSettings


@dataclass
class Ros1Settings(RosSettings):
    _name: ClassVar[str] = "franka_ros1"
    _takes_joints: ClassVar[bool] = False
    default_controller: ClassVar[str] = "serl"
    reflex_reports: ClassVar[tuple[str, ...]] = ("mode",)

    base_frame: str = "panda_link0"
    target_topic: str = "/cartesian_impedance_controller/equilibrium_pose"
    state_topic: str = "/franka_state_controller/franka_states"  # FrankaState
    recovery_action: str = "/franka_control/error_recovery"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.compliance.require_isotropic("the controller of SERL or franka_ros")

    @property
    def controller_name(self) -> str:
        """`controller`, or else the namespace of `target_topic`."""
        return self.controller or self.target_topic.rpartition("/")[0].rpartition("/")[2]

    @property
    def description_parameter(self) -> str:
        return f"{self._prefix()}/robot_description"

    def _state_advice(self) -> str:
        return f"Check that {self._named('state_topic')} is published. For an older franka_ros, source its workspace."
