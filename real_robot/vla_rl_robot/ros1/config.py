"""`robot=franka_ros1`: how its driver, its virtual node and a rehearsal's master are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from vla_rl_robot.driver import Driver, Node
from vla_rl_robot.ros1.settings import Ros1Settings

if TYPE_CHECKING:
    from vla_rl_robot.ros1.bus import Ros1Bus

_REMEDY = (
    "Source ROS 1's setup.bash first, or name its Python in robot.python. On Debian: sudo apt-get install "
    "python3-{rosmaster,rospy,actionlib,actionlib-msgs,sensor-msgs,geometry-msgs,std-msgs,numpy}"
)
# ROS_HOSTNAME overrides ROS_IP, and cannot be unset from here.
_LOOPBACK = {"ROS_IP": "127.0.0.1", "ROS_HOSTNAME": "127.0.0.1", "ROS_IPV6": "off"}


@dataclass
class FrankaRos1Config(Ros1Settings):
    def connect(self, say: Callable[[str], None]) -> Driver:
        from vla_rl_robot.ros1.driver import Ros1Driver

        return Ros1Driver(self.in_namespace(), self._bus("vla_rl_bridge"), say)

    def node(self, send: Callable[[str, Any], None]) -> Node:
        from vla_rl_robot.ros1.node import Ros1Node

        return Ros1Node(self.in_namespace(), self._bus("virtual_franka"), send)

    def master(self) -> Any:
        """In a process under `python`: a master for any free port, not yet started."""
        try:
            from rosmaster.master import Master
        except ImportError as error:
            raise self._import_error(error, _REMEDY) from None
        return Master(port=0)

    @contextmanager
    def isolated(self) -> Iterator[dict[str, str]]:
        from vla_rl_robot.channel import ChildProcess
        from vla_rl_robot.launch import interpreter

        entry, python = "vla_rl_robot.ros1.master:serve", interpreter(self.python)
        with TemporaryDirectory(prefix="vla-rl-ros-") as logs:
            variables = {**_LOOPBACK, "ROS_LOG_DIR": logs}
            with closing(ChildProcess("The rehearsal's ROS master", entry, self, python, variables)) as master:
                yield {**variables, "ROS_MASTER_URI": master.ask("uri", timeout=self.connect_s)}

    def _bus(self, name: str) -> Ros1Bus:
        try:
            from vla_rl_robot.ros1.bus import Ros1Bus
        except ImportError as error:
            raise self._import_error(error, _REMEDY) from None
        return Ros1Bus(name, self.connect_s)
