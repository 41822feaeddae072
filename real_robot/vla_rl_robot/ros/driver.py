"""The part of the driver that ROS 1 and ROS 2 share: targets, the hand, the cameras and the operator's topics."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vla_rl_robot.driver import OPEN_WIDTH, WORDS, Driver, GoalStatus, Stiffness, Twist
from vla_rl_robot.ros.bus import ActionClient, Bus, Publisher
from vla_rl_robot.ros.messages import ROBOT_MODES, frame_of, image_kind, pose_fields, twist_of, width_of
from vla_rl_robot.ros.services import ControllerMonitor, PollingThread, StiffnessClient
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.safety import ArmState
from vla_rl_robot.teleop.joystick import Joystick

_FINGERS_S = 1.0  # for which they may be silent: they report more slowly than the arm
_CHECK_S = 0.05  # between looks at the graph, which cost more than the rest of a tick
_DISCOVERY_S = 5.0  # before a peer that is missing is worth a warning


class RosDriver(Driver):
    """A subclass reads the arm's state, makes the parts that are None here, and then calls `_start`.

    A dry run advertises nothing, since CRISP ignores a topic that has two publishers.
    """

    def __init__(self, config: RosSettings, bus: Bus, say: Callable[[str], None]) -> None:
        super().__init__(say)
        self._config, self._bus, self._began = config, bus, time.monotonic()
        self._targets: Publisher | None = None
        self._hand: ActionHand | TopicHand | None = None
        self._recovery: ActionClient | None = None
        self._controller: ControllerMonitor | None = None
        self._stiffness: StiffnessClient | None = None
        self._fingers_stamp: float | None = None
        self._checked = -math.inf
        self._active = True  # the controller, at the last refresh
        self._restarted = False  # it has been inactive since our last target
        bus.subscribe(config.fingers_topic, "sensor_msgs/JointState", self._take_fingers)
        for role, camera in config.sources().items():
            bus.subscribe(camera.source, image_kind(camera.source), partial(self._take_frame, role))
        OperatorTopics(config, bus, self)

    @abstractmethod
    def _measured(self) -> ArmState | None: ...

    def refresh(self) -> None:
        self.state = self._measured()
        active = self._controller is None or self._controller.active
        if active and not self._active and self._stiffness is not None:
            self._stiffness.repeat()
        changed, self._active, self._restarted = active != self._active, active, self._restarted or not active
        self.following = not self._restarted
        if changed or time.monotonic() - self._checked >= _CHECK_S:
            self._check_peers()

    def _check_peers(self) -> None:
        self._checked = time.monotonic()
        problem = self._controller_problem()
        if problem and (self._config.safety.dry_run or self.state is None):  # no fault would tell of it
            self._warn_late("The arm", problem)
        self.unavailable = (None if self._config.safety.dry_run else problem) or self._gripper_problem()

    def command(self, values: np.ndarray, holding: bool) -> None:
        # CRISP keeps a target while it is inactive, and heads there on activation. Once it is active again, a
        # controller holds the pose that it found, and an older hold of ours would pull the arm away from there.
        if self._active and not (holding and self._restarted):
            self._publish(values, holding)
            self._restarted = False

    def grip(self, close: bool) -> None:
        if self._hand is not None:
            self._hand.grip(close)

    def set_stiffness(self, stiffness: Stiffness) -> None:
        if self._stiffness is not None:
            self._stiffness.request(stiffness)

    def recover(self) -> None:
        action = self._config.recovery_action

        def finish(error: str) -> None:
            if error:
                self._bus.warn(action, f"error recovery failed. {error}")

        if self._recovery is not None and self._recovery.connected():
            self._recovery.send({}, finish)
        else:
            self._bus.warn(action, "no server is in reach. Check robot.recovery_action.")

    def close(self) -> None:
        for worker in self._workers():
            worker.close()
        self._bus.close()

    def _start(self) -> None:
        self._bus.start()
        for worker in self._workers():
            worker.start()

    def _workers(self) -> list[PollingThread]:
        return [each for each in (self._stiffness, self._controller) if each is not None]

    def _publish(self, values: np.ndarray, holding: bool) -> None:
        if self._targets is not None:
            header = {"header.stamp": self._bus.stamp(), "header.frame_id": self._config.base_frame}
            self._targets.send({**header, **self._target_fields(values)})

    def _target_fields(self, values: np.ndarray) -> dict[str, Any]:
        return pose_fields(values)

    def _controller_problem(self) -> str | None:
        if self._controller is not None and (problem := self._controller.why_unavailable()):
            return problem
        if self._targets is not None and not self._targets.connected():
            return f"Nothing subscribes to {self._targets.name}. Start the controller, or name its topic."
        return None if self._stiffness is None else self._stiffness.problem

    def _gripper_problem(self) -> str | None:
        stamp, config = self._fingers_stamp, self._config
        if stamp is None or time.monotonic() - stamp > max(_FINGERS_S, config.safety.state_timeout):
            return f"The gripper is silent on {config.fingers_topic} (robot.fingers_topic). Launch it again."
        return None if self._hand is None else self._hand.why_unavailable()

    def _report_goal(self, status: GoalStatus, error: str) -> None:
        self.goal_error = error  # first, since the tick reads it once it sees the status
        self.goal = status

    def _captured(self, message: Any) -> float:
        """Return a header's stamp on the monotonic clock."""
        return time.monotonic() - (self._bus.age(message.header.stamp) if self._config.trust_stamps else 0.0)

    def _halted(self, topic: str, message: Any) -> bool:
        """Return whether the arm's mode ignores commands. Each such mode counts as a reflex, which allows guiding."""
        number = message.robot_mode
        mode = ROBOT_MODES[number] if number < len(ROBOT_MODES) else number
        if mode in ("other", "guiding", "user_stopped"):
            self._bus.warn(topic, f"the arm's mode is '{mode}'. Check its user stop and brakes, then recover.")
        return mode not in ("idle", "move")

    def _warn_late(self, about: str, text: str) -> None:
        if time.monotonic() - self._began > _DISCOVERY_S:
            self._bus.warn(about, text)

    def _take_fingers(self, message: Any) -> None:
        if (width := width_of(message)) is not None:
            self._fingers_stamp, self.width = self._captured(message), width

    def _take_frame(self, role: str, message: Any) -> None:
        self.frames[role] = frame_of(message, self._captured(message))


class ActionHand:
    """The Franka Hand behind franka_gripper's actions. Any thread calls `report` with the latest goal's status."""

    def __init__(self, config: RosSettings, bus: Bus, package: str, report: Callable[[GoalStatus, str], None]) -> None:
        self._speed, self._force = float(config.gripper.speed), float(config.gripper.force)
        self._move = bus.action_client(config.move_action, f"{package}/Move")
        self._grasp = bus.action_client(config.grasp_action, f"{package}/Grasp")
        self._report, self._goals = report, 0

    def grip(self, close: bool) -> None:
        self._goals = number = self._goals + 1

        def finish(error: str) -> None:
            if number == self._goals:
                self._report(GoalStatus.FAILED if error else GoalStatus.SUCCEEDED, error)

        self._report(GoalStatus.ACTIVE, "")
        if close:  # the object's width is unknown, and a grasp that ends outside its tolerance fails
            tolerance = {"epsilon.inner": OPEN_WIDTH, "epsilon.outer": OPEN_WIDTH}
            self._grasp.send({"width": 0.0, "speed": self._speed, "force": self._force, **tolerance}, finish)
        else:
            self._move.send({"width": OPEN_WIDTH, "speed": self._speed}, finish)

    def why_unavailable(self) -> str | None:
        for key, client in (("move_action", self._move), ("grasp_action", self._grasp)):
            if not client.connected():
                return f"Nothing serves {client.name} (robot.{key}). Launch franka_gripper."
        return None


class TopicHand:
    """A hand behind a topic, which gives no results."""

    def __init__(self, topic: str, bus: Bus) -> None:
        self._commands = bus.publisher(topic, "std_msgs/Float64MultiArray")

    def grip(self, close: bool) -> None:
        self._commands.send({"data": [0.0 if close else 1.0]})

    def why_unavailable(self) -> str | None:
        if self._commands.connected():
            return None
        return f"Nothing subscribes to {self._commands.name} (robot.gripper_topic). Launch the gripper's controller."


class OperatorTopics:
    """The operator's topics. ROS does not say who publishes, so only "stop" is heard unless the user names one."""

    def __init__(self, config: RosSettings, bus: Bus, driver: Driver) -> None:
        self._driver = driver
        self._joystick = Joystick("robot.joy_", config.joy_axes, config.joy_scales, config.joy_buttons, driver.say)
        if config.stop_topic:
            bus.listen(config.stop_topic, "std_msgs/Empty", lambda _: driver.say("stop"), stops=True)
        if config.words_topic:
            bus.listen(config.words_topic, "std_msgs/String", self._take_word)
            bus.listen(config.words_topic, "std_msgs/String", self._take_stop, stops=True)
        elif config.stop_topic:
            beside = f"{config.stop_topic.rpartition('/')[0]}/operator"
            bus.listen(beside, "std_msgs/String", partial(self._take_only_stop, beside), stops=True)
        if config.steering_topic:
            bus.subscribe(config.steering_topic, "geometry_msgs/Twist", lambda each: self._steer(twist_of(each)))
        if config.joy_topic:
            bus.listen(config.joy_topic, "sensor_msgs/Joy", self._take_joy)

    def _take_word(self, message: Any) -> None:
        if (word := _word(message)) not in WORDS:
            raise ValueError(f"{word!r:.50} is none of {', '.join(WORDS)}.")
        self._driver.say(word)

    def _take_stop(self, message: Any) -> None:
        if _word(message) == "stop":
            self._driver.say("stop")

    def _take_only_stop(self, topic: str, message: Any) -> None:
        if _word(message) != "stop":
            raise ValueError(
                "only 'stop' is heard. To let anyone on the ROS network operate the arm, set "
                f"robot.operator_topic={topic}."
            )
        self._driver.say("stop")

    def _take_joy(self, message: Any) -> None:
        self._steer(self._joystick.update(message.axes, message.buttons))

    def _steer(self, motion: np.ndarray) -> None:
        self._driver.twist = Twist(time.monotonic(), motion)


def _word(message: Any) -> str:
    return message.data.strip().lower()
