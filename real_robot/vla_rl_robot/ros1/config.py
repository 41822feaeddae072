"""`robot=franka_ros1`: making its driver, and the node and the private master of a rehearsal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from vla_rl.contracts import InputError
from vla_rl.process import Channel
from vla_rl_robot.driver import Driver, VirtualNode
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

    def node(self, send: Callable[[str, Any], None]) -> VirtualNode:
        from vla_rl_robot.virtual_franka.ros_nodes import Ros1Node

        return Ros1Node(self.in_namespace(), self._bus("virtual_franka"), send)

    def master(self) -> Any:
        """Return a ROS master for any free port, not yet started. Call this under `robot.python`."""
        try:
            from rosmaster.master import Master
        except ImportError as error:
            raise self._import_error(error, _REMEDY) from None
        return Master(port=0)

    @contextmanager
    def isolated(self) -> Iterator[dict[str, str]]:
        from vla_rl_robot.rpc import RpcProcess, find_interpreter

        entry, python = "vla_rl_robot.ros1.config:serve_master", find_interpreter(self.python)
        with TemporaryDirectory(prefix="vla-rl-ros-") as logs:
            variables = {**_LOOPBACK, "ROS_LOG_DIR": logs}
            with closing(RpcProcess("The rehearsal's ROS master", entry, self, python, variables)) as master:
                yield {**variables, "ROS_MASTER_URI": master.ask("uri", timeout=self.connect_s)}

    def _bus(self, name: str) -> Ros1Bus:
        try:
            from vla_rl_robot.ros1.bus import Ros1Bus
        except ImportError as error:
            raise self._import_error(error, _REMEDY) from None
        return Ros1Bus(name, self.connect_s)


def serve_master(descriptor: int) -> None:
    """Run a rehearsal's ROS master until the channel closes. Answer every message with the master's address."""
    parent = Channel(descriptor)
    (config,) = parent.receive()
    try:
        master = config.master()
    except InputError as error:
        parent.send((error, None))
        return
    master.start()
    with suppress(EOFError, OSError):
        while True:
            parent.send((None, master.uri))
            parent.receive()
    master.stop()
