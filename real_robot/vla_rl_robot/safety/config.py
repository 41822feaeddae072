"""The `robot.safety.*` settings, and the Panda's and the FR3's own limits, which they may not exceed.

Joint ranges and speeds are from franka_description's `joint_limits.yaml`, and Cartesian rates from Franka's FCI
specification. Joint accelerations and jerks, and the FR3's slowing near its stops, are from libfranka's
`rate_limiting.h`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from vla_rl.contracts import InputError, require, unknown
from vla_rl_robot.safety.messages import unit_quaternion, vector

_TRIAL_BOX = (0.3, -0.3, 0.05), (0.7, 0.3, 0.6)  # for an arm that cannot hit anything: a dry run's, or a virtual one


class Rates(NamedTuple):
    """Limits of a motion, in metres or radians per second, second² and second³."""

    speed: float
    acceleration: float
    jerk: float


@dataclass(frozen=True)
class ArmLimits:
    """A model's joint ranges and rates. `joint` holds the weakest joint's rates.

    `slowing` has a pair (c, k) for each joint, whose speed towards a stop `d` away may not pass sqrt(k d) - c.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    joint: Rates
    translation: Rates
    rotation: Rates
    slowing: tuple[tuple[float, float], ...] = ()

    def joint_range(self, margin: float, speed: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and highest angles `[7]` that are `margin` from the stops and permit `speed`."""
        inset = np.maximum(margin, [(speed + c) ** 2 / k for c, k in self.slowing] or 0.0)
        return np.array(self.low) + inset, np.array(self.high) - inset


ARMS = {
    "panda": ArmLimits(
        low=(-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973),
        high=(2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973),
        joint=Rates(2.175, 7.5, 3750.0),
        translation=Rates(1.7, 13.0, 6500.0),
        rotation=Rates(2.5, 25.0, 12500.0),
    ),
    "fr3": ArmLimits(
        low=(-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159),
        high=(2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159),
        joint=Rates(2.62, 7.5, 3750.0),  # acceleration and jerk are kept to those of the Panda's weakest joint
        translation=Rates(3.0, 9.0, 4500.0),
        rotation=Rates(2.5, 17.0, 8500.0),
        slowing=((0.3, 12.0), (0.2, 5.17), (0.2, 7.0), (0.3, 8.0), (0.35, 34.0), (0.35, 11.0), (0.35, 34.0)),
    ),
}


@dataclass(frozen=True)
class SafetyConfig:
    """`robot.safety.*`, in metres, radians, seconds and newtons, in the base frame. The defaults are slow.

    A `lead` is the furthest that a command may be from the measurement. Commands trail their targets by
    speed / acceleration + acceleration / jerk seconds, and a lead that is short for that lag lowers the speed.
    """

    arm: str = "panda"  # or "fr3"
    dry_run: bool = False
    tool_offset: tuple[float, ...] | None = (0.0, 0.0, 0.1034)  # from the flange, on its axes: the Franka Hand's

    box_low: tuple[float, ...] | None = None  # a real arm needs both corners
    box_high: tuple[float, ...] | None = None
    reference: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)  # xyzw: the tool pointing down
    max_rotation: float = 0.8  # from the reference, about any axis
    joint_margin: float = 0.1  # from the stops; an FR3 keeps more where its own speed limit asks for it

    translation_speed: float = 0.1
    translation_acceleration: float = 2.0
    translation_jerk: float = 100.0
    translation_lead: float = 0.04
    rotation_speed: float = 0.5
    rotation_acceleration: float = 6.0
    rotation_jerk: float = 300.0
    rotation_lead: float = 0.25
    joint_speed: float = 0.5  # of each joint
    joint_acceleration: float = 6.0
    joint_jerk: float = 300.0
    joint_lead: float = 0.2

    # SERL's controller presses with at most 20 N on an axis, and franka_ros has its reflex there, untared.
    max_force: float = 15.0
    max_torque: float = 4.0  # Nm
    tare: tuple[float, ...] | None = None  # the force that the free arm reports, if it has been measured
    max_tare: float = 5.0  # a reading further than this from `tare`, or from zero, counts as a contact
    waive_force_limit: bool = False  # for a driver that reports no force
    stall_timeout: float = 3.0  # of pressing without moving

    state_timeout: float = 0.2
    frame_timeout: float = 0.5
    policy_timeout: float = 0.5  # since the last action, or since arming
    tick_timeout: float = 0.25  # between two ticks

    def __post_init__(self) -> None:
        if not isinstance(self.arm, str) or self.arm not in ARMS:
            raise unknown("robot.safety.arm", self.arm, ARMS)
        for name in ("dry_run", "waive_force_limit"):
            self._require(name, isinstance(getattr(self, name), bool), "true or false")
        self._check_workspace()
        for motion in ("translation", "rotation", "joint"):
            self._check_rates(motion)
        for name, most in (("translation_lead", 0.2), ("rotation_lead", 1.0), ("joint_lead", 1.0)):
            self._positive(name, most)
        for name in ("max_force", "max_torque"):
            self._positive(name, note="; to do without a limit, set robot.safety.waive_force_limit=true")
        for name in ("max_tare", "stall_timeout", "state_timeout", "frame_timeout", "policy_timeout", "tick_timeout"):
            self._positive(name)

    @property
    def box(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The low and the high corner that are in force."""
        low, high = _TRIAL_BOX
        return low if self.box_low is None else self.box_low, high if self.box_high is None else self.box_high

    def require_box(self) -> None:
        """Refuse to move a real arm without a workspace, since no default can know where its table and walls are."""
        if not self.dry_run and (self.box_low is None or self.box_high is None):
            raise InputError(
                "A real arm needs a workspace. Set robot.safety.box_low=[X,Y,Z] and robot.safety.box_high=[X,Y,Z] to "
                "its corners, in metres from the base. robot.safety.dry_run=true runs without one and moves nothing."
            )

    def rates(self, motion: str) -> Rates:
        """Return the limits of "translation", "rotation" or "joint"."""
        return Rates(*(getattr(self, f"{motion}_{rate}") for rate in Rates._fields))

    def joint_range(self) -> tuple[np.ndarray, np.ndarray]:
        return ARMS[self.arm].joint_range(self.joint_margin, self.joint_speed)

    def _check_workspace(self) -> None:
        for name in ("box_low", "box_high", "tool_offset", "tare"):
            value = getattr(self, name)
            self._require(name, value is None or vector(value, 3) is not None, "three finite numbers")
        low, high = self.box
        ordered = all(below < above for below, above in zip(low, high))
        require(ordered, "robot.safety.box_high", high, f"above robot.safety.box_low, {low}, on every axis")
        self._require("reference", unit_quaternion(self.reference) is not None, "a unit quaternion, xyzw")
        self._positive("max_rotation", 3.0)
        self._positive("joint_margin", 1.0)

    def _check_rates(self, motion: str) -> None:
        for rate, most in zip(Rates._fields, getattr(ARMS[self.arm], motion)):
            self._positive(f"{motion}_{rate}", most, f", the limit of the {self.arm}")
        for lower, higher in (("speed", "acceleration"), ("acceleration", "jerk")):
            least = getattr(self, f"{motion}_{lower}")
            expected = f"at least {least}, to take robot.safety.{motion}_{lower} to zero within a second"
            self._require(f"{motion}_{higher}", getattr(self, f"{motion}_{higher}") >= least, expected)

    def _positive(self, name: str, most: float = math.inf, note: str = "") -> None:
        value = getattr(self, name)
        number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        expected = "a finite number above 0" if math.isinf(most) else f"above 0 and at most {most}"
        self._require(name, number and 0 < value <= most, expected + note)

    def _require(self, name: str, condition: bool, expected: str) -> None:
        require(condition, f"robot.safety.{name}", getattr(self, name), expected)
