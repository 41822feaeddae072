"""The operator's topics: stop, words, a twist and a joystick."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np

from vla_rl_robot.driver import WORDS, Driver, Twist
from vla_rl_robot.ros.bus import Bus
from vla_rl_robot.ros.fields import twist_of
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.teleop.joystick import Joystick


class OperatorTopics:
    """ROS does not tell who publishes, so all but a stop is heard only on topics that the user has named."""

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
