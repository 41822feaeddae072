"""The driver for franka_ros, whose FrankaState has the whole of the arm's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import InputError
from vla_rl_robot.libfranka import described_arm, wrench_on_tool, wrong_arm
from vla_rl_robot.ros.driver import RosDriver
from vla_rl_robot.ros.hand import ActionHand
from vla_rl_robot.ros1.controller import ReconfigureClient, Ros1Monitor
from vla_rl_robot.ros1.settings import Ros1Settings
from vla_rl_robot.ros1.transforms import matrix_from, pose_from
from vla_rl_robot.safety import ArmState

if TYPE_CHECKING:
    from vla_rl_robot.ros1.bus import Ros1Bus

_UNCHANGED = 1e-9  # metres, or of a quaternion's components. A motion's first command may differ by less than 1 µm.


class Ros1Driver(RosDriver):
    _config: Ros1Settings

    def __init__(self, config: Ros1Settings, bus: Ros1Bus, say: Callable[[str], None]) -> None:
        _check_arm(config, bus)
        super().__init__(config, bus, say)
        self._latest: ArmState | None = None
        self._sent: np.ndarray | None = None  # the last target, unless it was a hold
        bus.subscribe(config.state_topic, "franka_msgs/FrankaState", self._take_state)
        if config.controller_manager:
            self._controller = Ros1Monitor(config, bus)
        if not config.safety.dry_run:
            self._targets = bus.publisher(config.target_topic, "geometry_msgs/PoseStamped")
            self._hand = ActionHand(config, bus, "franka_gripper", self._report_goal)
            self._recovery = bus.action_client(config.recovery_action, "franka_msgs/ErrorRecovery")
            if config.compliance.given():
                self._stiffness = ReconfigureClient(config, bus)
        self._start()

    def _measured(self) -> ArmState | None:
        return self._latest

    def _publish(self, values: np.ndarray, holding: bool) -> None:
        """Every message zeroes SERL's integrator, so a target that stands is sent once. A hold must not wind it up."""
        if holding or self._restarted or self._sent is None or np.abs(values - self._sent).max() > _UNCHANGED:
            super()._publish(values, holding)
            self._sent = None if holding else values.copy()

    def _take_state(self, message: Any) -> None:
        stamp, halted = self._captured(message), self._halted(self._config.state_topic, message)
        force, torque = wrench_on_tool(matrix_from(message.O_T_EE), matrix_from(message.EE_T_K), message.K_F_ext_hat_K)
        self._latest = ArmState(stamp, pose_from(message.O_T_EE), np.array(message.q), force, halted, torque)


def _check_arm(config: Ros1Settings, bus: Ros1Bus) -> None:
    """franka_ros describes a Panda unless it is told otherwise, and SERL's launch file does not tell it."""
    source = config.description_parameter
    found, configured = described_arm(str(bus.parameter(source))), config.safety.arm
    if found == "fr3" != configured:
        raise InputError(wrong_arm(source, "fr3", configured))
    if found == "panda" != configured:
        bus.warn(source, f"it describes a Panda, but robot.safety.arm is '{configured}'. Check which arm this is.")
