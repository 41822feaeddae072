"""The `robot.safety.*` settings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from vla_rl.contracts.errors import require, unknown
from vla_rl_robot.safety.arms import ARMS, Rates
from vla_rl_robot.safety.checks import unit_quaternion, vector


@dataclass(frozen=True)
class SafetyConfig:
    """Metres, radians, seconds and newtons, in the base frame. The defaults are slow.

    A `lead` is the furthest that a command may be from the measurement. Commands trail their targets by
    speed / acceleration + acceleration / jerk seconds, and a lead that is short for that lag lowers the speed.
    """

    arm: str = "panda"  # or "fr3"
    dry_run: bool = False

    box_low: tuple[float, ...] = (0.3, -0.3, 0.05)
    box_high: tuple[float, ...] = (0.7, 0.3, 0.6)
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

    max_force: float = 25.0
    waive_force_limit: bool = False  # for a driver that reports no force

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
        self._positive("max_force", note="; to do without a limit, set robot.safety.waive_force_limit=true")
        for name in ("state_timeout", "frame_timeout", "policy_timeout", "tick_timeout"):
            self._positive(name)

    def rates(self, motion: str) -> Rates:
        """The limits of "translation", "rotation" or "joint"."""
        return Rates(*(getattr(self, f"{motion}_{rate}") for rate in Rates._fields))

    def joint_range(self) -> tuple[np.ndarray, np.ndarray]:
        return ARMS[self.arm].joint_range(self.joint_margin, self.joint_speed)

    def _check_workspace(self) -> None:
        for name in ("box_low", "box_high"):
            self._require(name, vector(getattr(self, name), 3) is not None, "three finite numbers")
        ordered = all(low < high for low, high in zip(self.box_low, self.box_high))
        self._require("box_high", ordered, f"above robot.safety.box_low, {self.box_low}, on every axis")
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
