"""The `robot.*` settings that every Franka shares. The bridge gets a copy, and its Python may be 3.8."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from vla_rl.contracts import ActionSpec, InputError, RobotConfig, bounded, require, unknown
from vla_rl_robot.driver import Driver, Stiffness, VirtualNode
from vla_rl_robot.gripper import GripperConfig
from vla_rl_robot.safety import SafetyConfig, Space
from vla_rl_robot.safety.geometry import length, turn_between
from vla_rl_robot.safety.messages import unit_quaternion, vector
from vla_rl_robot.state_frame import StateFrame
from vla_rl_robot.teleop.joystick import check_mapping

FITS = ("crop", "pad")
_CAMERA_FLAGS = ("swap_red_blue", "upside_down", "mirrored")
_MAX_CAMERA_DELAY_S = 5.0

PHASES = ("task", "reset")
# The upper ends are SERL's. A controller that allows less refuses the value when it is set.
_STIFFNESS_RANGES = {"translation": (10, 6000, "N/m"), "rotation": (1, 300, "Nm/rad")}

_TELEOP_DEVICES = ("spacemouse", "gamepad")

SCENE_CHOICES = {
    "controller": ("serl", "franka_ros", "crisp", "franky"),
    "reflex_report": ("mode", "silent", "frozen"),
    "hand": ("goals", "crisp_adapter"),
    "clock": ("real", "simulated"),
}

DEFAULT_STEPS = 200  # of an episode on a real arm, or of a person's on the virtual one
ANCHORS = ("command", "step", "chunk")
_PACES = ("progress", "clock")
_MODES = {"cartesian": ("delta", "absolute"), "joint": ("delta", "absolute", "velocity")}


@dataclass(frozen=True)
class ActionConfig:
    """`robot.action.*`: what a policy's numbers mean. The defaults are the tabletop simulator's."""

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
        """The space in which the safety layer gets these actions."""
        if self.space == "cartesian":
            return Space.POSE
        return Space.JOINT_VELOCITY if self.mode == "velocity" else Space.JOINT_POSITION


@dataclass(frozen=True)
class PaceConfig:
    """`robot.pace.*`: an action lasts until the arm has caught up, or with `mode=clock` exactly one period."""

    mode: str = "progress"
    tolerance: float = bounded(0.02, gt=0, le=0.2)  # metres that the tool may still have to go; less after a small step
    stall_s: float = bounded(0.5, gt=0, le=10)  # an arm that has stood still for so long will get no nearer
    timeout_s: float = bounded(5.0, gt=0, le=30)  # the longest that an action waits for the arm

    def __post_init__(self) -> None:
        if self.mode not in _PACES:
            raise unknown("robot.pace.mode", self.mode, _PACES)


@dataclass(frozen=True)
class ResetConfig:
    """`robot.reset.*`: how the arm returns to its start before each episode."""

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
        """`path` as a list of waypoints, also if it is a single one."""
        if not self.path:
            return []
        return self.path if isinstance(self.path, list) and isinstance(self.path[0], list) else [self.path]


@dataclass(frozen=True)
class ComplianceConfig:
    """`robot.compliance.*`: the impedance controller's stiffness during episodes and between them."""

    task: Stiffness = field(default_factory=Stiffness)
    reset: Stiffness = field(default_factory=Stiffness)

    def __post_init__(self) -> None:
        for key, value in self.given().items():
            least, most, unit = _STIFFNESS_RANGES[key.rpartition(".")[2]]
            inside = np.shape(value) in ((), (3,)) and least <= np.min(value) and np.max(value) <= most
            require(bool(inside), key, value, f"a number from {least} to {most} {unit}, or three for x, y and z")

    def given(self) -> dict[str, float | tuple[float, float, float]]:
        """Return the values that are set, by their full keys."""
        return {
            f"robot.compliance.{phase}.{part}": value
            for phase in PHASES
            for part in _STIFFNESS_RANGES
            if (value := getattr(getattr(self, phase), part)) is not None
        }

    def require_isotropic(self, controller: str) -> None:
        for key, value in self.given().items():
            require(np.ptp(value) == 0, key, value, f"one number, since {controller} has one stiffness for all axes")

    def require_unset(self, reason: str) -> None:
        for key, value in self.given().items():
            require(False, key, value, f"null, since {reason}")


@dataclass(frozen=True)
class TeleopConfig:
    """`robot.teleop.*`: a SpaceMouse or a gamepad.

    A device has six axes, as its user sees them: forward, left, up, and right-handed turns about these.
    """

    device: str | None = None
    axes: tuple[int | None, ...] = (0, 1, 2, 3, 4, 5)  # the device's axis for the base's x, y, z, roll, pitch and yaw
    scales: tuple[float, ...] = (1.0,) * 6  # the share of the speed limit at full travel; negative to reverse
    dead_zone: float = 0.1  # as a share of the travel
    buttons: dict[str, Any] = field(default_factory=dict)  # a button's name by word, over the device's own; null: none

    def __post_init__(self) -> None:
        if self.device is not None and self.device not in _TELEOP_DEVICES:
            raise unknown("robot.teleop.device", self.device, _TELEOP_DEVICES)
        check_mapping("robot.teleop.", self.axes, self.scales, dict.fromkeys(self.buttons, 0))
        present = all(each is None or each < 6 for each in self.axes)
        require(present, "robot.teleop.axes", self.axes, "six axes, each from 0 to 5 or null")
        require(max(map(abs, self.scales)) <= 1, "robot.teleop.scales", self.scales, "six numbers from -1 to 1")
        require(0 <= self.dead_zone <= 0.5, "robot.teleop.dead_zone", self.dead_zone, "from 0 to 0.5")
        for word, name in self.buttons.items():
            require(name is None or isinstance(name, str), f"robot.teleop.buttons.{word}", name, "a button's name")
        if self.device is None:
            for each in fields(self):
                if getattr(self, each.name) not in (each.default, {}):
                    raise InputError(
                        f"robot.teleop.{each.name} would have no effect, since there is no device. "
                        f"Add robot.teleop.device={'|'.join(_TELEOP_DEVICES)}, or leave it out."
                    )


@dataclass(frozen=True)
class SceneConfig:
    """`robot.scene.*`: the virtual Franka. `randomise` and `shift` are the tabletop simulator's."""

    randomise: Any = False
    shift: str | None = None
    rig: int | None = None  # every episode has the variation drawn for this number, as in one lab; null: its own
    delay_s: float | None = bounded(None, ge=0, le=1)  # of every command, in place of a drawn one

    controller: str | None = None  # null: serl under ROS 1, and otherwise crisp
    reflex_report: str | None = None  # null: silent under ROS 2, and otherwise mode
    hand: str = "goals"  # how robot=virtual commands the hand
    clock: str = "real"

    payload_kg: float = bounded(0.0, ge=0, le=3)  # that the arm does not know of
    tool_offset: Any = None  # [x, y, z] from the true tool to the reported one, on the tool's axes
    camera_offsets: Any = None  # by role: a move [x, y, z] and a rotation vector, on the camera's own axes
    camera_delay_s: float = bounded(0.0, ge=0, le=1)  # which the frames' stamps do not show

    def __post_init__(self) -> None:
        for name, choices in SCENE_CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise unknown(f"robot.scene.{name}", value, choices)
        if self.tool_offset is not None:
            small = _within(self.tool_offset, [0.2] * 3)
            require(small, "robot.scene.tool_offset", self.tool_offset, "[x,y,z], each within 0.2 m")
        if self.camera_offsets is not None:
            by_role = isinstance(self.camera_offsets, dict)
            require(
                by_role, "robot.scene.camera_offsets", self.camera_offsets, "a table by role, such as {scene: [...]}"
            )
            for role, offset in self.camera_offsets.items():
                small = _within(offset, [0.5] * 3 + [1.0] * 3)
                require(small, f"robot.scene.camera_offsets.{role}", offset, "[x,y,z,rx,ry,rz], within 0.5 m and 1 rad")


@dataclass(frozen=True)
class CameraConfig:
    """`robot.cameras.ROLE`: where a camera's frames come from, and how they become images."""

    source: str  # a topic; without ROS a device's number or path, or realsense:SERIAL
    swap_red_blue: bool = False  # for a source that states the wrong channel order
    upside_down: bool = False  # the camera is mounted upside down, so frames are turned by 180°
    mirrored: bool = False
    crop: tuple[int, int, int, int] | None = None  # left, top, right, bottom, in pixels of the upright frame
    fit: str = "crop"  # a frame of another shape than the image keeps its middle, or with "pad" gets black bars
    delay_s: float = 0.0  # how much older a frame is than its stamp

    @classmethod
    def of(cls, role: str, value: Any, fit: str = "crop") -> CameraConfig:
        """Parse a source, or a table of the fields. `fit` is `robot.image_fit`, which a table may override."""
        key, values = f"robot.cameras.{role}", value if isinstance(value, dict) else {"source": value}
        names = [each.name for each in fields(cls)]
        for name, given in values.items():
            if name not in names:
                raise unknown("key", f"{key}.{name}", [f"{key}.{each}" for each in names])
            require(name not in _CAMERA_FLAGS or isinstance(given, bool), f"{key}.{name}", given, "true or false")
        if not isinstance(values.get("source"), (str, int)) or values["source"] == "":
            raise InputError(f"{key} names no source. Set {key}=TOPIC_OR_DEVICE, or {key}.source beside other keys.")
        for name, given in (("robot.image_fit", fit), (f"{key}.fit", values.get("fit", fit))):
            if given not in FITS:
                raise unknown(name, given, FITS)
        delay_s = values.get("delay_s", 0.0)
        in_range = type(delay_s) in (int, float) and 0 <= delay_s <= _MAX_CAMERA_DELAY_S
        require(in_range, f"{key}.delay_s", delay_s, f"from 0 to {_MAX_CAMERA_DELAY_S:g} seconds")
        parsed = {"source": str(values["source"]), "crop": _parse_crop(f"{key}.crop", values.get("crop"))}
        return cls(**{"fit": fit, **values, **parsed, "delay_s": float(delay_s)})


@dataclass
class FrankaSettings(RobotConfig):
    _name: ClassVar[str]  # as in robot=NAME
    _takes_joints: ClassVar[bool] = True
    has_middleware: ClassVar[bool] = True  # between the bridge and the virtual Franka
    default_controller: ClassVar[str] = "crisp"  # of the virtual Franka
    reflex_reports: ClassVar[tuple[str, ...]] = ("mode", "silent", "frozen")  # that it can rehearse; the default first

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
    share: float | None = bounded(None, gt=0, le=2)  # the executed share of a delta; null: the policy's
    gain: float = bounded(1.0, gt=0, le=5)  # on deltas that start from an observation, on a fixed clock
    rtc: bool = False  # real-time chunking
    deadband: float = 0.02  # a joystick's deflection below it counts as zero

    python: str | None = None  # the bridge's interpreter; null: this one
    control_hz: float = 100.0  # commands a second
    connect_s: float = 20.0  # how long to wait for the first state and frames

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
        """Make the driver, in the bridge's process. Move nothing, and raise an InputError if something is missing."""

    @abstractmethod
    def advice(self, missing: str) -> str:
        """Say what to check if `missing`, which is "state", "gripper" or a camera's role, stays silent."""

    def node(self, send: Callable[[str, Any], None]) -> VirtualNode:
        """Make the node that presents the virtual Franka to the driver, in a process under `robot.python`."""
        raise InputError(f"robot={self._name} has no virtual arm. Rehearse with robot=virtual.")

    def isolated(self) -> AbstractContextManager[dict[str, str]]:
        """Yield environment variables under which the bridge and the node find each other, but no real arm."""
        return nullcontext({})

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the fixed clock for a stored run that names no pace, since it was played that way."""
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
    def words_topic(self) -> str | None:
        """The topic on which the operator may publish words, if there is one."""
        return None

    @property
    def paced(self) -> bool:
        """Whether a policy's actions wait for the arm. A velocity means nothing without its duration."""
        return self.pace.mode == "progress" and self.action.mode != "velocity"

    @property
    def period_s(self) -> float:
        """The shortest duration of an action."""
        return self.slowdown / self.action.rate_hz

    def frame_size(self) -> tuple[int, int]:
        sides = self.image_size if isinstance(self.image_size, (list, tuple)) else [self.image_size] * 2
        whole = len(sides) == 2 and all(str(side).isdecimal() and 16 <= int(side) <= 2048 for side in sides)
        require(whole, "robot.image_size", self.image_size, "a side from 16 to 2048, or [height,width]")
        return int(sides[0]), int(sides[1])

    def sources(self) -> dict[str, CameraConfig]:
        """Return the cameras by role, without the roles that are null."""
        return {
            role: CameraConfig.of(role, value, self.image_fit)
            for role, value in self.cameras.items()
            if value is not None
        }

    def waypoints(self) -> list[np.ndarray]:
        """Return the reset's waypoints as poses or joint angles `[7]`, each checked against the safety limits."""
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


def _parse_crop(key: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    whole = isinstance(given, (list, tuple)) and len(given) == 4 and all(type(each) is int for each in given)
    ordered = whole and 0 <= given[0] < given[2] and 0 <= given[1] < given[3]
    require(ordered, key, given, "[left,top,right,bottom] in whole pixels from the top left corner")
    return tuple(given)


def _within(given: Any, bounds: list[float]) -> bool:
    values = vector(given, len(bounds))
    return values is not None and bool((np.abs(values) <= bounds).all())
