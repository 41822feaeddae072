"""A driver without the arm's own state, whose topics differ between ROS 1 and ROS 2."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vla_rl_robot.compliance import Stiffness
from vla_rl_robot.driver import Driver, GoalStatus
from vla_rl_robot.ros.bus import ActionClient, Bus, Publisher
from vla_rl_robot.ros.controller import ControllerMonitor
from vla_rl_robot.ros.fields import ROBOT_MODES, pose_fields, width_of
from vla_rl_robot.ros.hand import ActionHand, TopicHand
from vla_rl_robot.ros.images import frame_of, image_kind
from vla_rl_robot.ros.operator import OperatorTopics
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.ros.stiffness import StiffnessClient
from vla_rl_robot.ros.worker import Worker
from vla_rl_robot.safety import ArmState

_FINGERS_S = 1.0  # for which they may be silent: they report more slowly than the arm
_CHECK_S = 0.05  # between looks at the graph, which cost more than the rest of a tick
_DISCOVERY_S = 5.0  # before a peer that is missing is worth a warning


class RosDriver(Driver):
    """A subclass makes the parts that are None here, and then calls `_start`.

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

    def _workers(self) -> list[Worker]:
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
        """A header's stamp on the monotonic clock."""
        return time.monotonic() - (self._bus.age(message.header.stamp) if self._config.trust_stamps else 0.0)

    def _halted(self, topic: str, message: Any) -> bool:
        """Every mode in which the arm does not follow counts as a reflex, whose hold moves with a guided arm."""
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
