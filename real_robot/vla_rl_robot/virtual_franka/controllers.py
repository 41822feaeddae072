"""The gains and limits of the impedance controllers that drive real Frankas.

Each is a spring and a damper at the tool, `τ = Jᵀ(K clip(e) − D J q̇) + N τ_posture + Coriolis`, with a limit on the
torque's rate. The values are from:

- serl_franka_controllers 1f140ef.
- franka_ros c11f000: its Cartesian impedance example, and franka_control's collision thresholds, which SERL's launch
  file uses too.
- crisp_controllers 8093548, with the FR3 gains and the collision script of its demos, db5a36b. We take its default
  null-space damping of −1 to mean 2√K, as it does for the tool. That version applies the −1 literally.
- franky 209e3a9, with the default gains and the range of `robot=franka_direct`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from vla_rl_robot.settings import FrankaSettings


@dataclass(frozen=True)
class JointLaw:
    """A spring and a damper on each joint."""

    stiffness: tuple[float, ...]  # Nm/rad
    damping: tuple[float, ...] | None = None  # Nms/rad; None: 2 sqrt(stiffness)
    clip: float = math.inf  # of the error, in radians
    max_torque: float = math.inf
    compensates_friction: bool = False


@dataclass(frozen=True)
class ControllerSpec:
    """Pairs are (translation, rotation). A rate is the share of the way that a filter goes in a millisecond."""

    stiffness: tuple[float, float]  # N/m and Nm/rad
    max_stiffness: tuple[float, float]
    clip: tuple[float, float]  # of the error on each axis
    posture: JointLaw  # in the null space, towards the joints at which the controller started
    reflex_wrench: tuple[float, float]  # N and Nm on each axis
    reflex_torques: tuple[float, ...]  # Nm on each joint
    damping: tuple[float, float] | None = None  # None: 2 sqrt(stiffness)
    joints: JointLaw | None = None  # for joint targets, if it takes them
    target_rate: float = 1.0
    gain_rate: float = 1.0
    torque_step: float = 1.0  # Nm in a millisecond
    regularisation: float = 1e-6  # of the pseudo-inverse in the null space's projector
    quaternion_error: bool = False  # the rotation's error is sin(angle / 2), which halves its stiffness
    on_tool_axes: bool = False  # the stiffness and the clip apply on the tool's axes, not on the base's
    joint_limits: tuple[float, float] = (1.0, 0.0)  # within so many radians of a stop, it pushes with up to so many Nm
    stiffness_by_axis: bool = True
    clamps_stiffness: bool = False  # a stiffness that is out of range is clamped; False: it is refused
    keeps_target: bool = False  # a target that comes while it is inactive is applied on activation


_FRANKA_ROS = ControllerSpec(
    stiffness=(200.0, 10.0),
    max_stiffness=(400.0, 30.0),
    clip=(math.inf, math.inf),
    posture=JointLaw((0.5,) * 7),
    reflex_wrench=(20.0, 25.0),
    reflex_torques=(20.0, 20.0, 18.0, 18.0, 16.0, 14.0, 12.0),
    target_rate=0.005,
    gain_rate=0.005,
    regularisation=0.2,
    quaternion_error=True,
    stiffness_by_axis=False,
    clamps_stiffness=True,
)
_SERL_DAMPING = 2 * math.sqrt(0.2)
_CRISP_WEIGHTS = (150.0, 150.0, 150.0, 150.0, 50.0, 30.0, 10.0)

CONTROLLERS = {
    "serl": replace(
        _FRANKA_ROS,
        stiffness=(2000.0, 150.0),
        max_stiffness=(6000.0, 300.0),
        damping=(89.0, 7.0),
        clip=(0.01, 0.05),
        # The first joint's error counts 100 times, and its speed 2 sqrt(100) times.
        posture=JointLaw((100 * 0.2, *[0.2] * 6), (20 * _SERL_DAMPING, *[_SERL_DAMPING] * 6)),
    ),
    "franka_ros": _FRANKA_ROS,
    "crisp": ControllerSpec(
        stiffness=(400.0, 30.0),
        max_stiffness=(5000.0, 5000.0),
        clip=(0.1, 0.5),
        posture=JointLaw((2.0,) * 7, max_torque=5.0),
        reflex_wrench=(40.0, 35.0),
        reflex_torques=(35.0, 35.0, 32.0, 30.0, 29.0, 27.0, 24.0),
        joints=JointLaw(
            tuple(5.0 * weight for weight in _CRISP_WEIGHTS),
            tuple(0.5 * weight for weight in _CRISP_WEIGHTS),
            max_torque=5.0,
            compensates_friction=True,
        ),
        target_rate=0.9,
        torque_step=0.5,
        on_tool_axes=True,
        joint_limits=(0.3, 5.0),
        keeps_target=True,
    ),
    "franky": ControllerSpec(  # with the gains that robot=franka_direct gives it
        stiffness=(1000.0, 50.0),
        max_stiffness=(3000.0, 300.0),
        clip=(0.1, 0.25),
        posture=JointLaw((5.0,) * 7),
        reflex_wrench=(30.0, 30.0),
        reflex_torques=(20.0,) * 7,
        joints=JointLaw((300.0, 300.0, 300.0, 300.0, 100.0, 75.0, 30.0), clip=0.5),
        gain_rate=1 - math.exp(-0.001 / 0.1),
    ),
}


def controller_name(config: FrankaSettings) -> str:
    return config.scene.controller or config.default_controller


def reflex_report(config: FrankaSettings) -> str:
    return config.scene.reflex_report or config.reflex_reports[0]
