"""The `robot.*` settings that ROS 1 and ROS 2 share."""

from __future__ import annotations

import copy
import re
from abc import abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from vla_rl.contracts import InputError, require
from vla_rl_robot.config import FrankaConfig
from vla_rl_robot.ros.messages import image_kind
from vla_rl_robot.teleop.joystick import check_mapping

_WORDS_TOPIC = "/vla_rl/operator"
_TWIST_TOPIC = "/vla_rl/twist"
_OPERATOR_KEYS = ("stop_topic", "operator_topic", "twist_topic", "joy_topic")
_NAME = re.compile(r"/?[A-Za-z_]\w*(/\w+)*", re.ASCII)

Settings = TypeVar("Settings", bound="RosSettings")


@dataclass
class RosSettings(FrankaConfig):
    python: str | None = "/usr/bin/python3"
    trust_stamps: bool = True  # false, for clocks that are not synchronised: a message is as old as its arrival
    base_frame: str = ""  # the frame_id of targets
    namespace: str | None = None  # before the names of the arm and the hand, but not of cameras or the operator

    controller_manager: str | None = "/controller_manager"  # null: any subscriber counts as the controller
    controller: str | None = None  # its name there; null: the usual one
    target_topic: str = ""  # PoseStamped
    fingers_topic: str = "/franka_gripper/joint_states"
    move_action: str = "/franka_gripper/move"
    grasp_action: str = "/franka_gripper/grasp"
    recovery_action: str = ""

    stop_topic: str | None = "/vla_rl/stop"  # Empty
    operator_topic: str | None = None  # String; whoever can publish on it can arm
    twist_topic: str | None = None  # Twist
    joy_topic: str | None = None  # Joy
    joy_axes: Any = (0, 1, 2, 3, 4, 5)  # the axis for x, y, z, roll, pitch and yaw; null for none
    joy_scales: Any = (1, 1, 1, 1, 1, 1)  # of the same six; negative to reverse one
    joy_buttons: dict[str, Any] = field(default_factory=dict)  # by word

    def __post_init__(self) -> None:
        super().__post_init__()
        names = {key: getattr(self, key) for key in (*self._arm_keys(), *_OPERATOR_KEYS, "namespace", "controller")}
        names.update({f"cameras.{role}": camera.source for role, camera in self.sources().items()})
        for key, name in names.items():
            require(name is None or bool(_NAME.fullmatch(name)), f"robot.{key}", name, "a ROS name, such as /a/b_c")
        check_mapping("robot.joy_", self.joy_axes, self.joy_scales, self.joy_buttons)
        if self.joy_buttons and self.joy_topic is None:
            raise InputError("robot.joy_buttons is set, but no joystick is heard. Add robot.joy_topic=/joy.")

    @property
    def words_topic(self) -> str | None:
        """`operator_topic`, which is on by default only in the virtual Franka's private graph."""
        return self.operator_topic or (_WORDS_TOPIC if self.virtual else None)

    @property
    def steering_topic(self) -> str | None:
        """`twist_topic`, which is on by default only in the virtual Franka's private graph."""
        return self.twist_topic or (_TWIST_TOPIC if self.virtual else None)

    @property
    @abstractmethod
    def controller_name(self) -> str: ...

    @property
    def controller_path(self) -> str:
        """The controller's namespace, which lies beside its manager's."""
        parent = self.controller_manager.rpartition("/")[0] if self.controller_manager else self._prefix()
        return f"{parent}/{self.controller_name}"

    def in_namespace(self: Settings) -> Settings:
        """Return a copy whose names for the arm and the hand begin with `namespace`."""
        full = copy.copy(self)
        for key in self._arm_keys() if self.namespace else ():
            if (name := getattr(self, key)) is not None:
                setattr(full, key, f"{self._prefix()}/{name.lstrip('/')}")
        return full

    def advice(self, missing: str) -> str:
        if self.virtual:
            return "The machine may be too busy: raise robot.connect_s."
        full = self.in_namespace()
        if missing == "state":
            return full._state_advice()
        if missing == "gripper":
            return f"Check that {full._named('fingers_topic')} is published, which needs load_gripper:=true."
        topic = self.sources()[missing].source
        return f"Check that {topic} (robot.cameras.{missing}) is published, as {image_kind(topic)}."

    @abstractmethod
    def _state_advice(self) -> str: ...

    def _arm_keys(self) -> list[str]:
        keys = (each.name for each in fields(self) if each.name.endswith(("_topic", "_action", "_manager")))
        return [key for key in keys if key not in _OPERATOR_KEYS]

    def _prefix(self) -> str:
        return f"/{self.namespace.lstrip('/')}" if self.namespace else ""

    def _named(self, *keys: str) -> str:
        return " and ".join(f"{getattr(self, key)} (robot.{key})" for key in keys if getattr(self, key) is not None)

    def _import_error(self, error: ImportError, remedy: str) -> InputError:
        return InputError(
            f"robot={self._name} cannot import ROS under robot.python={self.python or 'null'} ({error}). {remedy}"
        )
