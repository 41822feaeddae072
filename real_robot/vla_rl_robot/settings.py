"""The `robot.*` settings that every Franka shares. They are copied to the bridge, whose Python may be 3.8."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np

from vla_rl.contracts import ActionSpec, InputError, RobotConfig, bounded, require, unknown
from vla_rl_robot.cameras.config import CameraConfig
from vla_rl_robot.compliance import ComplianceConfig
from vla_rl_robot.driver import Driver, Node
from vla_rl_robot.gripper import GripperConfig
from vla_rl_robot.safety import SafetyConfig, Space
from vla_rl_robot.safety.checks import unit_quaternion, vector
from vla_rl_robot.safety.geometry import length, turn_between
from vla_rl_robot.scene import SceneConfig
from vla_rl_robot.state_frame import StateFrame
from vla_rl_robot.teleop.config import TeleopConfig

DEFAULT_STEPS = 200  # of an episode on a real arm, or of a person's on the virtual one
ANCHORS = ("command", "step", "chunk")
_PACES = ("progress", "clock")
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
    def steerable(self) -> bool:
        """Whether a person can give such actions."""
        return (self.space, self.mode) == ("cartesian", "delta")

    @property
    def commanded(self) -> Space:
        if self.space == "cartesian":
            return Space.POSE
        return Space.JOINT_VELOCITY if self.mode == "velocity" else Space.JOINT_POSITION


@dataclass(frozen=True)
class PaceConfig:
    """How long a policy's action lasts: until the arm has caught up, or with `mode=clock` exactly one period."""

    mode: str = "progress"
    tolerance: float = bounded(0.02, gt=0, le=0.2)  # metres that the tool may still have to go; less after a small step
    stall_s: float = bounded(0.5, gt=0, le=10)  # an arm that has stood still for so long will get no nearer
    timeout_s: float = bounded(5.0, gt=0, le=30)  # the longest that an action waits for the arm

    def __post_init__(self) -> None:
        if self.mode not in _PACES:
            raise unknown("robot.pace.mode", self.mode, _PACES)


@dataclass(frozen=True)
class ResetConfig:
    path: Any = None  # waypoints: [x, y, z] or [x, y, z, qx, qy, qz, qw]; with joint actions, seven angles
    lift: float = bounded(0.05, ge=0, le=1)  # metres straight up before the first waypoint, if that is higher
    scatter: float = bounded(0.0, ge=0)  # the last one is moved by up to so many metres or radians on each axis
    gripper: str = "open"  # or "close", "keep"
    wait: bool = True  # for the operator to lay out the scene and say "go"

    def __post_init__(self) -> None:
        if self.gripper not in ("open", "close", "keep"):
            raise unknown("robot.reset.gripper", self.gripper, ("open", "close", "keep"))

    @property
    def waypoints(self) -> list[Any]:
        """One waypoint may stand by itself."""
        if not self.path:
            return []
        return self.path if isinstance(self.path, list) and isinstance(self.path[0], list) else [self.path]


@dataclass
class FrankaSettings(RobotConfig):
    _name: ClassVar[str]  # as in robot=NAME
    _takes_joints: ClassVar[bool] = True
    has_middleware: ClassVar[bool] = True  # between the bridge and the virtual Franka

    instruction: Any = None  # a text, or a list of them: one task each
    cameras: dict[str, Any] = field(default_factory=dict)  # by role: a source, or the fields of CameraConfig
    image_size: Any = 224  # a side, or [height, width]
    image_fit: str = "crop"  # a frame of another shape keeps its middle, or with "pad" gets black bars
    state_frame: Any = "base"  # of eef_pos: base, a simulator's world such as libero_table, or a table of offsets
    action: ActionConfig = field(default_factory=ActionConfig)
    safety: SafetyConfig = field(default_factory=SafetyConfig)
    gripper: GripperConfig = field(default_factory=GripperConfig)
    reset: ResetConfig = field(default_factory=ResetConfig)
    compliance: ComplianceConfig = field(default_factory=ComplianceConfig)
    teleop: TeleopConfig = field(default_factory=TeleopConfig)

    pace: PaceConfig = field(default_factory=PaceConfig)
    slowdown: float = 1.0  # each action lasts at least so many periods
    anchor: str = "command"  # a delta starts from the last target, its "step"'s observation, or its "chunk"'s
    share: float | None = bounded(None, gt=0, le=2)  # of each delta that is executed; null: as in the policy's training
    gain: float = bounded(1.0, gt=0, le=5)  # on deltas that start from an observation, on a fixed clock
    rtc: bool = False  # real-time chunking
    deadband: float = 0.02  # a person's input below it is none

    python: str | None = None  # the bridge's interpreter; null: this one
    control_hz: float = 100.0  # commands a second
    connect_s: float = 20.0  # for the first state and frames

    virtual: bool = False  # the tabletop simulator stands in for the arm
    scene: SceneConfig = field(default_factory=SceneConfig)
    unattended: bool = False  # arms and recovers by itself, which only a virtual arm or a dry run may

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.action.space == "joint" and not self._takes_joints:
            raise InputError(f"robot={self._name} takes no joint actions. Use robot=franka_ros2 or franka_direct.")
        if self.anchor not in ANCHORS:
            raise unknown("robot.anchor", self.anchor, ANCHORS)
        require(self.slowdown >= 1, "robot.slowdown", self.slowdown, "at least 1")
        if self.gain != 1 and (self.anchor == "command" or self.paced):
            raise InputError(
                f"robot.gain={self.gain:g} makes up for lag, which no longer shortens a step, so the arm would "
                "overshoot. Leave it out, or keep it with robot.anchor=step robot.pace.mode=clock."
            )
        if self.action.space == "joint":
            self.compliance.require_unset("joint actions have no Cartesian stiffness")
        StateFrame.of(self.state_frame)
        timeout, least = self.safety.policy_timeout, 1.5 * self.period_s
        require(timeout >= least, "robot.safety.policy_timeout", timeout, f"at least 1.5 actions, or {least:.3g} s")
        slowest = max(2 / self.safety.tick_timeout, 1 / self.period_s)
        require(slowest <= self.control_hz <= 1000, "robot.control_hz", self.control_hz, f"from {slowest:g} to 1000")
        require(0 <= self.deadband < 1, "robot.deadband", self.deadband, "from 0 to below 1")
        require(self.connect_s > 0, "robot.connect_s", self.connect_s, "positive")
        harmless = self.virtual or self.safety.dry_run
        require(harmless or not self.unattended, "robot.unattended", True, "false: a person must arm a real arm")
        if not self.virtual and self.scene != SceneConfig():
            raise InputError("robot.scene.* describes the virtual Franka. Add robot.virtual=true, or leave it out.")
        self.frame_size()
        self.sources()
        self.waypoints()

    @abstractmethod
    def connect(self, say: Callable[[str], None]) -> Driver:
        """In the bridge's process. It moves nothing, and raises an InputError for whatever is lacking."""

    @abstractmethod
    def advice(self, missing: str) -> str:
        """What to check if "state", "gripper" or a camera of this role stays silent."""

    def node(self, send: Callable[[str, Any], None]) -> Node:
        """In a process under `python`: the virtual Franka's end of what `connect` connects to."""
        raise InputError(f"robot={self._name} has no virtual arm. Rehearse with robot=virtual.")

    def isolated(self) -> AbstractContextManager[dict[str, str]]:
        """Variables under which the bridge and the node find each other, and cannot find a real arm."""
        return nullcontext({})

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A run that was stored without a pace was played on the fixed clock, and goes on so."""
        return {"pace": {"mode": "clock"}}

    def unused_keys(self) -> dict[str, str]:
        unused = {}
        if not self.paced:
            why = "robot.pace.mode is clock" if self.pace.mode == "clock" else "robot.action.mode is velocity"
            unused.update({"pace.tolerance": why, "pace.timeout_s": why})
        if self.anchor != "command" or self.action.mode != "delta":
            unused["share"] = "only deltas (robot.action.mode) with robot.anchor=command have a share"
        if self.action.space == "joint":
            unused["reset.lift"] = "robot.action.space is joint"
        return unused

    @property
    def paced(self) -> bool:
        """Whether a policy's actions wait for the arm. A velocity means nothing without its duration."""
        return self.pace.mode == "progress" and self.action.mode != "velocity"

    @property
    def period_s(self) -> float:
        return self.slowdown / self.action.rate_hz

    def frame_size(self) -> tuple[int, int]:
        sides = self.image_size if isinstance(self.image_size, (list, tuple)) else [self.image_size] * 2
        whole = len(sides) == 2 and all(str(side).isdecimal() and 16 <= int(side) <= 2048 for side in sides)
        require(whole, "robot.image_size", self.image_size, "a side from 16 to 2048, or [height,width]")
        return int(sides[0]), int(sides[1])

    def sources(self) -> dict[str, CameraConfig]:
        """By role. A role that is null has no camera."""
        return {
            role: CameraConfig.of(role, value, self.image_fit)
            for role, value in self.cameras.items()
            if value is not None
        }

    def waypoints(self) -> list[np.ndarray]:
        """The scripted reset, as poses or joint angles."""
        return [self._waypoint(each) for each in self.reset.waypoints]

    def _waypoint(self, given: Any) -> np.ndarray:
        key, safety = "A waypoint of robot.reset.path", self.safety
        if self.action.commanded is not Space.POSE:
            joints, (least, most) = vector(given, 7), safety.joint_range()
            inside = joints is not None and bool(((least <= joints) & (joints <= most)).all())
            require(inside, key, given, "seven angles within the joints' range")
            return np.array(given, float)
        pose = vector([*given, *safety.reference] if vector(given, 3) is not None else given, 7)
        quaternion = None if pose is None else unit_quaternion(pose[3:])
        require(quaternion is not None, key, given, "[x,y,z], or that and a unit quaternion xyzw")
        assert pose is not None and quaternion is not None
        low, high = safety.box
        require(
            bool(((low <= pose[:3]) & (pose[:3] <= high)).all()), key, given, f"inside the box from {low} to {high}"
        )
        turned = length(turn_between(np.array(safety.reference), quaternion))
        require(turned <= safety.max_rotation, key, given, "within robot.safety.max_rotation of the reference")
        return np.concatenate((pose[:3], quaternion))
