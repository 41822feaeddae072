"""The Franka Hand behind franka_gripper's actions, or behind a topic that gives no results."""

from __future__ import annotations

from collections.abc import Callable

from vla_rl_robot.driver import OPEN_WIDTH, GoalStatus
from vla_rl_robot.ros.bus import Bus
from vla_rl_robot.ros.settings import RosSettings


class ActionHand:
    """`report` gets the status of the latest goal and its error, from any thread."""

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
    def __init__(self, topic: str, bus: Bus) -> None:
        self._commands = bus.publisher(topic, "std_msgs/Float64MultiArray")

    def grip(self, close: bool) -> None:
        self._commands.send({"data": [0.0 if close else 1.0]})

    def why_unavailable(self) -> str | None:
        if self._commands.connected():
            return None
        return f"Nothing subscribes to {self._commands.name} (robot.gripper_topic). Launch the gripper's controller."
