"""`robot=franka_ros2`: making its driver and the node of a rehearsal, and keeping a rehearsal from real arms."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vla_rl.contracts import InputError
from vla_rl_robot.driver import Driver, VirtualNode
from vla_rl_robot.ros2.settings import Ros2Settings, installed

if TYPE_CHECKING:
    from vla_rl_robot.ros2.bus import Ros2Bus

_DOMAINS = range(1, 102)  # whose ports lie below Linux's ephemeral ones, less the default
_LOCALHOST = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_LOCALHOST_ONLY": "1", "SKIP_DEFAULT_XML": "1"}
_NAMING_PEERS = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "FASTRTPS_DEFAULT_PROFILES_FILE",
    "FASTDDS_DEFAULT_PROFILES_FILE",
    "CYCLONEDDS_URI",
)
_REHEARSAL = "/vla_rl_rehearsal"  # before every name, as an arm on this machine may be in the domain that was drawn


@dataclass
class FrankaRos2Config(Ros2Settings):
    def connect(self, say: Callable[[str], None]) -> Driver:
        from vla_rl_robot.ros2.driver import Ros2Driver

        return Ros2Driver(self.in_namespace(), self._bus(f"vla_rl_bridge_{os.getpid()}"), say)

    def node(self, send: Callable[[str, Any], None]) -> VirtualNode:
        from vla_rl_robot.virtual_franka.ros_nodes import Ros2Node

        return Ros2Node(self.in_namespace(), self._bus(self.controller_name), send)

    def isolated(self) -> AbstractContextManager[dict[str, str]]:
        own = os.environ.get("ROS_DOMAIN_ID", "").strip().lstrip("0")
        domain = secrets.choice([str(each) for each in _DOMAINS if str(each) != own])  # whatever the run's seed
        blanked = {name: "" for name in _NAMING_PEERS if name in os.environ}
        return nullcontext({**_LOCALHOST, **blanked, "ROS_DOMAIN_ID": domain})

    def _bus(self, name: str) -> Ros2Bus:
        try:
            from vla_rl_robot.ros2.bus import Ros2Bus
        except ImportError as error:
            remedy = "Source ROS 2's setup.bash first, or name its Python in robot.python."
            raise self._import_error(error, remedy) from None
        if self.gripper_topic is None and not installed("franka_msgs"):
            raise InputError(
                "The gripper's actions need franka_msgs, which robot.python cannot import. Source franka_ros2's "
                "workspace first, or set robot.gripper_topic to CRISP's /gripper/gripper_position_controller/commands."
            )
        if self.managed and not installed("controller_manager_msgs"):
            raise InputError(
                "robot.python cannot import controller_manager_msgs, which tell of the controller's state and of "
                "reflexes. Install ros-$ROS_DISTRO-controller-manager-msgs, or set robot.controller_manager=null."
            )
        return Ros2Bus(name, _REHEARSAL if self.virtual else "")
