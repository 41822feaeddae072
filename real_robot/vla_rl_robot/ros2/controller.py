"""The lifecycle of the hardware and of CRISP's controller: watching it, and bringing it back after a reflex.

franka_hardware reports a reflex by failing, before it stores the state. The controller_manager then takes the hardware
out of "active". Jazzy deactivates the controllers too, so the state falls silent. Humble leaves them active.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl_robot.ros.bus import ActionClient, ServiceError
from vla_rl_robot.ros.controller import ControllerMonitor
from vla_rl_robot.ros2.manager import ACTIVE, ControllerManager
from vla_rl_robot.ros2.settings import BROADCASTER, Ros2Settings
from vla_rl_robot.ros2.state import StateTopics

if TYPE_CHECKING:
    from vla_rl_robot.ros2.bus import Ros2Bus

_RECOVERY_S = 15.0  # for libfranka's error recovery
_STATE_S = 5.0  # for the broadcasters' first messages
_PRIMING_S = 0.02  # between the targets that are sent before activation
_PRIMING_TARGETS = 10  # CRISP takes a target in a callback, which nothing acknowledges


class Ros2Monitor(ControllerMonitor):
    """`publish` sends a target, whatever the controller's state."""

    _config: Ros2Settings

    def __init__(
        self,
        config: Ros2Settings,
        bus: Ros2Bus,
        state: StateTopics,
        recovery: ActionClient | None,
        publish: Callable[[np.ndarray], None],
    ) -> None:
        super().__init__(config)
        self._bus, self._state, self._recovery, self._publish = bus, state, recovery, publish
        self._manager = ControllerManager(str(config.controller_manager), bus)
        self._controllers: dict[str, Any] = {}
        self._hardware: list[Any] = []
        self._failed: list[str] = []  # the hardware components that are not active
        self._asked = self._in_reflex = False
        self._failure = ""  # of the last recovery
        self._needs_broadcaster = any(BROADCASTER in each for each in (config.wrench_topic, config.state_topic) if each)

    @property
    def reflex(self) -> bool:
        """It lasts until recovery has ended, so that the hold follows the arm up to the controller's activation."""
        return self._in_reflex or bool(self._failed)

    def recover(self) -> None:
        self._asked = True
        self.wake()

    def why_unavailable(self) -> str | None:
        return (self._failure + problem) if (problem := super().why_unavailable()) else None

    def _step(self) -> None:
        if self._asked:
            try:
                self._recover()
                self._failure = ""
            except ServiceError as error:
                self._failure = f"Recovery failed. {error} "
                self._bus.warn(f"Recovery at {time.strftime('%X')}", str(error))
            finally:
                self._asked = False
        super()._step()
        self._in_reflex = False
        if self._needs_broadcaster and self._controllers and not self._failed:
            self._needs_broadcaster = False
            self._start_broadcaster()

    def _poll(self) -> str | None:
        name = self._config.controller_name
        # In this order, a controller that a reflex has deactivated is never seen beside active hardware.
        controllers = self._manager.controllers()
        ours = controllers.get(name)
        self._hardware = self._manager.hardware(ours.required_command_interfaces if ours else ())
        self._controllers = controllers
        self._failed = [each.name for each in self._hardware if each.state.id != ACTIVE]
        self.active = ours is not None and ours.state == "active" and not self._failed
        if self._failed:
            return f"The hardware {self._failed[0]} is not active, as after a reflex. Clear the cause, then recover."
        if ours is None:
            return self._not_loaded(list(controllers))
        if not self.active:
            return f"The controller '{name}' is {ours.state}. Recover, which activates it where the arm is."
        self._failure = ""
        return self._not_subscribed()

    def _not_subscribed(self) -> str | None:
        name, topic = self._config.controller_name, self._config.commanded_topic
        if name in self._bus.subscribers(topic):
            return None
        return f"The controller '{name}' does not subscribe to {topic}. Check that name and robot.controller."

    def _recover(self) -> None:
        """The steps of franka_hardware's manual, with a fresh target before the last."""
        name, manager = self._config.controller_name, self._manager
        self.problem = self._poll()
        state = self._state.latest()
        self._in_reflex = bool(self._failed) or (state is not None and state.reflex)
        if self._failed or self._state.frozen:
            self.active = False
            manager.switch(deactivate=self._commanding())
        if self._in_reflex:
            self._clear_error()
        for component in self._failed:
            manager.activate_hardware(component)
        self.problem = self._poll()
        if self.active or name not in self._controllers:
            return
        inactive = [each for each in self._controllers.values() if each.state == "inactive"]
        for each in inactive:
            if each.type.endswith("Broadcaster") and not each.required_command_interfaces:
                self._try_to_activate(each.name)
        self._send_measured_target()
        manager.switch([name], self._commanding())

    def _commanding(self) -> list[str]:
        """The active controllers that command our hardware."""
        ours = {one.name for each in self._hardware for one in each.command_interfaces}
        active = (each for each in self._controllers.values() if each.state == "active")
        return [each.name for each in active if ours.intersection(each.required_command_interfaces)]

    def _try_to_activate(self, broadcaster: str) -> None:
        """It may be of no use to us. If it is, the state stays silent, and that ends the recovery."""
        try:
            self._manager.switch([broadcaster])
        except ServiceError as error:
            self._bus.warn(broadcaster, str(error))

    def _clear_error(self) -> None:
        action = self._config.recovery_action
        if self._recovery is None:
            raise ServiceError(f"{action} needs franka_msgs. Source franka_ros2's workspace, and start again.")
        if not self._recovery.connected():
            raise ServiceError(f"Nothing serves {action}. Check robot.recovery_action.")
        errors: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._recovery.send({}, errors.put)
        try:
            failed = bool(errors.get(timeout=_RECOVERY_S))
        except queue.Empty:
            failed = True
        if failed:
            raise ServiceError(f"{action} did not succeed. Release the user stop, or clear the error in Desk.")

    def _send_measured_target(self) -> None:
        """CRISP applies the last target that it heard, however old, on activation."""
        config, began, sent = self._config, time.monotonic(), 0
        while sent < _PRIMING_TARGETS:
            if self._closing.wait(_PRIMING_S):
                raise ServiceError("The command has ended.")
            if problem := second_publisher(self._bus, config.commanded_topic) or self._not_subscribed():
                raise ServiceError(problem)
            state, now = self._state.latest(), time.monotonic()
            if state is not None and not state.reflex and state.stamp > max(began, now - config.safety.state_timeout):
                self._publish(state.pose if config.takes_poses else state.joints)
                sent += 1
            elif now - began > _STATE_S:
                raise ServiceError("The arm gives no fresh state, or is still stopped. Check its broadcasters.")

    def _start_broadcaster(self) -> None:
        """CRISP's launch file does not start it, and nothing else tells the force. It commands nothing."""
        if BROADCASTER not in self._controllers:
            try:
                self._manager.spawn(BROADCASTER, f"{BROADCASTER}/FrankaRobotStateBroadcaster")
            except ServiceError as error:
                self._bus.warn(BROADCASTER, f"it is not loaded, and did not start. {error} Add it to the launch file.")


def second_publisher(bus: Ros2Bus, topic: str) -> str | None:
    if bus.count_publishers(topic) <= 1:
        return None
    return (
        f"Another node publishes on {topic}, so CRISP ignores every target, a hold too. End that node. "
        f"`ros2 topic info -v {topic}` names it."
    )
