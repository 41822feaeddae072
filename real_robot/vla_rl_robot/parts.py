"""The parts of `robot.*`: actions, cameras, gripper, reset and the virtual scene."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any

from vla_rl.contracts import ActionSpec, InputError
from vla_rl.contracts.errors import require, unknown
from vla_rl_robot.safety import Space

ANCHORS = ("step", "chunk")
_MODES = {"cartesian": ("delta", "absolute"), "joint": ("delta", "absolute", "velocity")}


@dataclass(frozen=True)
class ActionConfig:
    """The defaults are the tabletop simulator's."""

    space: str = "cartesian"
    mode: str = "delta"
    rate_hz: float = 10.0
    metres_per_unit: float = 0.05
    radians_per_unit: float = 0.5  # per second, for velocities
    gripper_close: float = 1.0
    gripper_open: float = -1.0

    def __post_init__(self) -> None:
        if self.space not in _MODES:
            raise unknown("robot.action.space", self.space, _MODES)
        if self.mode not in _MODES[self.space]:
            raise unknown(f"robot.action.mode for {self.space} actions", self.mode, _MODES[self.space])
        require(1 <= self.rate_hz <= 100, "robot.action.rate_hz", self.rate_hz, "from 1 to 100")
        for name in ("metres_per_unit", "radians_per_unit"):
            require(getattr(self, name) > 0, f"robot.action.{name}", getattr(self, name), "positive")
        distinct = self.gripper_close != self.gripper_open
        require(distinct, "robot.action.gripper_close", self.gripper_close, "other than robot.action.gripper_open")

    @property
    def spec(self) -> ActionSpec:
        spec = ActionSpec(size=7 if self.space == "cartesian" else 8, **asdict(self))
        return spec.within(*spec.limits)  # a step of 1 is the robot's own limit, whatever a policy was taught

    @property
    def commanded(self) -> Space:
        if self.space == "cartesian":
            return Space.POSE
        return Space.JOINT_VELOCITY if self.mode == "velocity" else Space.JOINT_POSITION


@dataclass(frozen=True)
class CameraConfig:
    source: str  # a topic; without ROS a device's number or path, or realsense:SERIAL
    swap_red_blue: bool = False  # for a source that names its channel order wrongly
    upside_down: bool = False  # mounted so: turned by 180°
    mirrored: bool = False

    @classmethod
    def of(cls, role: str, value: Any) -> CameraConfig:
        """From a source, or from a table of the fields."""
        key, values = f"robot.cameras.{role}", value if isinstance(value, dict) else {"source": value}
        names = [each.name for each in fields(cls)]
        for name, given in values.items():
            if name not in names:
                raise unknown("key", f"{key}.{name}", [f"{key}.{each}" for each in names])
            require(name == "source" or isinstance(given, bool), f"{key}.{name}", given, "true or false")
        if not isinstance(values.get("source"), (str, int)) or values["source"] == "":
            raise InputError(f"{key} names no source. Set {key}=TOPIC_OR_DEVICE, or {key}.source beside other keys.")
        return cls(**{**values, "source": str(values["source"])})


@dataclass(frozen=True)
class GripperConfig:
    speed: float = 0.1  # m/s
    force: float = 20.0  # N
    interval_s: float = 0.5  # the least between two commands: the Franka Hand drops those that come faster

    def __post_init__(self) -> None:
        require(0 < self.speed <= 0.1, "robot.gripper.speed", self.speed, "above 0 and at most 0.1")
        require(0 < self.force <= 70, "robot.gripper.force", self.force, "above 0 and at most 70")
        require(self.interval_s >= 0, "robot.gripper.interval_s", self.interval_s, "0 or more")


@dataclass(frozen=True)
class ResetConfig:
    path: Any = None  # waypoints: [x, y, z] or [x, y, z, qx, qy, qz, qw]; with joint actions, seven angles
    scatter: float = 0.0  # the last one is moved by up to so many metres or radians on each axis
    gripper: str = "open"  # or "close", "keep"
    wait: bool = True  # for the operator to lay out the scene and say "go"

    def __post_init__(self) -> None:
        if self.gripper not in ("open", "close", "keep"):
            raise unknown("robot.reset.gripper", self.gripper, ("open", "close", "keep"))
        require(self.scatter >= 0, "robot.reset.scatter", self.scatter, "0 or more")

    @property
    def waypoints(self) -> list[Any]:
        """One waypoint may stand by itself."""
        if not self.path:
            return []
        return self.path if isinstance(self.path, list) and isinstance(self.path[0], list) else [self.path]


@dataclass(frozen=True)
class SceneConfig:
    """Of the virtual Franka. The first two are the tabletop simulator's."""

    randomise: Any = False
    shift: str | None = None
    rig: int | None = None  # every episode has the variation drawn for this number, as in one lab; null: its own
    delay_s: float | None = None  # of every command, in place of a drawn one

    def __post_init__(self) -> None:
        require(0 <= (self.delay_s or 0) <= 1, "robot.scene.delay_s", self.delay_s, "from 0 to 1")
