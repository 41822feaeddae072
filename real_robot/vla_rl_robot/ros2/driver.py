"""The driver for CRISP and franka_ros2: reading the arm's state, and recovering its controller after a reflex.

franka_hardware reports a reflex by failing, before it stores the state. The controller_manager then takes the hardware
out of "active". Jazzy deactivates the controllers too, so the state falls silent. Humble leaves them active.
"""

from __future__ import annotations

import math
import queue
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl_robot.libfranka import wrong_arm
from vla_rl_robot.ros.bus import ActionClient, ServiceError
from vla_rl_robot.ros.driver import ActionHand, RosDriver, TopicHand
from vla_rl_robot.ros.messages import find_arm, joints_of, pose_of, wrench_of
from vla_rl_robot.ros.services import ControllerMonitor
from vla_rl_robot.ros2.services import ACTIVE, ControllerManager, ParameterClient
from vla_rl_robot.ros2.settings import BROADCASTER, Ros2Settings, installed
from vla_rl_robot.safety import ArmState
from vla_rl_robot.safety.geometry import rotate

if TYPE_CHECKING:
    from vla_rl_robot.ros2.bus import Ros2Bus


_OVERDUE_S = 0.07  # two periods of the slowest topic, at 30 Hz

_SAMPLE_S = 0.01
_FROZEN_S = 0.05  # of messages in which the arm's own clock, which counts milliseconds, stands still

_RECOVERY_S = 15.0  # for libfranka's error recovery
_STATE_S = 5.0  # for the broadcasters' first messages
_PRIMING_S = 0.02  # between the targets that are sent before activation
_PRIMING_TARGETS = 10  # CRISP takes a target in a callback, which nothing acknowledges


class Ros2Driver(RosDriver):
    _config: Ros2Settings
    _bus: Ros2Bus
    _controller: Ros2Monitor | None

    def __init__(self, config: Ros2Settings, bus: Ros2Bus, say: Callable[[str], None]) -> None:
        super().__init__(config, bus, say)
        self._state = StateTopics(config, bus, self._captured, self._halted)
        self._overdue = False
        if not config.safety.dry_run:
            self._advertise()
        if config.managed:
            publish = partial(self._publish, holding=True)
            self._controller = Ros2Monitor(config, bus, self._state, self._recovery, publish)
        self._start()

    def recover(self) -> None:
        if self._controller is None:
            super().recover()
        elif not self._config.safety.dry_run:
            self._controller.recover()

    def _advertise(self) -> None:
        config, bus = self._config, self._bus
        kind = "geometry_msgs/PoseStamped" if config.takes_poses else "sensor_msgs/JointState"
        self._targets = bus.publisher(config.commanded_topic, kind)
        if config.gripper_topic:
            self._hand = TopicHand(config.gripper_topic, bus)
        else:
            self._hand = ActionHand(config, bus, "franka_msgs", self._report_goal)
        if installed("franka_msgs"):
            self._recovery = bus.action_client(config.recovery_action, "franka_msgs/ErrorRecovery")
        if config.compliance.given():
            self._stiffness = ParameterClient(config, bus)

    def _measured(self) -> ArmState | None:
        state = self._state.latest()
        if state is None:
            for topic in self._state.silent():
                self._warn_late(topic, "nothing has come, so the arm has no state.")
            return None
        if self._controller is None:
            return state
        overdue = time.monotonic() - state.stamp > _OVERDUE_S
        if overdue and not self._overdue:  # a reflex must be known as one before the state counts as stale
            self._controller.wake()
        self._overdue = overdue
        return replace(state, reflex=True) if self._controller.reflex else state

    def _controller_problem(self) -> str | None:
        config, model = self._config, self._state.model
        if model is not None and model != config.safety.arm:
            return wrong_arm(f"the names in {config.joints_topic}", model, config.safety.arm)
        return second_publisher(self._bus, config.commanded_topic) or super()._controller_problem()

    def _target_fields(self, values: np.ndarray) -> dict[str, Any]:
        if self._config.takes_poses:
            return super()._target_fields(values)
        return {"name": self._state.joint_names, "position": values.tolist()}


class StateTopics:
    """Assembles the arm's state from the several topics in which CRISP and franka_ros2 publish it.

    `captured` returns a message's stamp on the monotonic clock, and `halted` whether its robot_mode is a reflex.
    """

    def __init__(
        self, config: Ros2Settings, bus: Ros2Bus, captured: Callable[[Any], float], halted: Callable[[str, Any], bool]
    ) -> None:
        self._config, self._captured, self._halted = config, captured, halted
        self.joint_names: list[str] | None = None if config.joint_names is None else list(config.joint_names)
        self.model: str | None = None  # as the joints' names tell, unless the user gave them
        self.frozen = False
        self._clock = math.nan  # the arm's own
        self._parts: dict[str, tuple[float, Any]] = {}  # stamp and value, by topic
        self._topics = [config.pose_topic, config.joints_topic]
        bus.subscribe(config.pose_topic, "geometry_msgs/PoseStamped", self._recorder(config.pose_topic, pose_of))
        bus.subscribe(config.joints_topic, "sensor_msgs/JointState", self._recorder(config.joints_topic, self._joints))
        if topic := config.wrench_topic:
            self._topics.append(topic)
            bus.subscribe(topic, "geometry_msgs/WrenchStamped", self._recorder(topic, wrench_of))
        if config.state_topic and installed("franka_msgs"):
            self._topics.append(config.state_topic)
            bus.sample(config.state_topic, "franka_msgs/FrankaRobotState", self._take_robot_state, _SAMPLE_S)
        elif config.state_topic and not config.virtual:
            bus.warn(config.state_topic, "not read without franka_msgs, so the arm's mode is unknown.")

    def silent(self) -> list[str]:
        """Return the topics on which nothing has ever arrived."""
        return [topic for topic in self._topics if topic not in self._parts]

    def latest(self) -> ArmState | None:
        if self.silent():
            return None
        config, parts = self._config, dict(self._parts)
        values: dict[str | None, Any] = {topic: value for topic, (_, value) in parts.items()}
        pose, reflex = values[config.pose_topic], self.frozen or values.get(config.state_topic, False)
        force, torque = self._on_tool(values[config.wrench_topic], pose) if config.wrench_topic else (None, None)
        oldest = min(stamp for stamp, _ in parts.values())
        return ArmState(oldest, pose, values[config.joints_topic], force, reflex, torque)

    def _on_tool(self, wrench: np.ndarray, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        force, torque = self._config.wrench_sign * wrench
        if self._config.wrench_in_base:
            return force, torque - np.cross(pose[:3], force)
        return rotate(pose[3:], force), rotate(pose[3:], torque)

    def _recorder(self, topic: str, read: Callable[[Any], Any]) -> Callable[[Any], None]:
        def keep(message: Any) -> None:
            if (value := read(message)) is not None:
                self._parts[topic] = self._captured(message), value

        return keep

    def _joints(self, message: Any) -> np.ndarray | None:
        if self.joint_names is None:
            if (found := find_arm(message.name)) is None:
                return None
            self.model, self.joint_names = found
        return joints_of(message, self.joint_names)

    def _take_robot_state(self, message: Any) -> None:
        """Watch the arm's clock: after an error, Humble repeats the last state with new stamps and mode "move"."""
        topic, stamp = str(self._config.state_topic), self._captured(message)
        if message.time != self._clock:
            self._clock, self.frozen = message.time, False
            self._parts[topic] = stamp, self._halted(topic, message)
        elif stamp - self._parts[topic][0] > _FROZEN_S:
            self.frozen = True


class Ros2Monitor(ControllerMonitor):
    """Watches the hardware and the controller, and recovers both. `publish` sends a target in any state."""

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
        """True until recovery has ended, so that the hold follows the arm until the controller is activated."""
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
        """Follow the steps of franka_hardware's manual, and send a fresh target before the last one.

        Deactivate the commanding controllers, clear the error, activate the hardware and every inactive broadcaster,
        send the measured state as the target, and activate our controller.
        """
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
        """Return the active controllers that command our hardware."""
        ours = {one.name for each in self._hardware for one in each.command_interfaces}
        active = (each for each in self._controllers.values() if each.state == "active")
        return [each.name for each in active if ours.intersection(each.required_command_interfaces)]

    def _try_to_activate(self, broadcaster: str) -> None:
        """Only warn on failure. If the broadcaster is needed, the state stays silent, and recovery fails on that."""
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
        """Send the measured pose, since on activation CRISP applies the last target that it heard, however old."""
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
        """Start the only source of the force, which CRISP's launch file leaves out. It commands nothing."""
        if BROADCASTER not in self._controllers:
            try:
                self._manager.spawn(BROADCASTER, f"{BROADCASTER}/FrankaRobotStateBroadcaster")
            except ServiceError as error:
                self._bus.warn(BROADCASTER, f"it is not loaded, and did not start. {error} Add it to the launch file.")


def second_publisher(bus: Ros2Bus, topic: str) -> str | None:
    """Return a message for the operator if another node publishes on `topic` too."""
    if bus.count_publishers(topic) <= 1:
        return None
    return (
        f"Another node publishes on {topic}, so CRISP ignores every target, a hold too. End that node. "
        f"`ros2 topic info -v {topic}` names it."
    )
