"""How stiff the arm's impedance controller is during the task and during a reset."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from vla_rl.contracts import require

PHASES = ("task", "reset")
# The most is SERL's. A controller that allows less refuses the value when it is set.
_RANGES = {"translation": (10, 6000, "N/m"), "rotation": (1, 300, "Nm/rad")}


@dataclass(frozen=True)
class Stiffness:
    """One number, or three for x, y and z. None stands for the value that the controller had at the start."""

    translation: float | tuple[float, float, float] | None = None  # N/m
    rotation: float | tuple[float, float, float] | None = None  # Nm/rad

    def diagonal(self, original: np.ndarray) -> np.ndarray:
        """`[6]`: translation and rotation on each axis, with the controller's `original` ones in place of None."""
        values = np.array(original, float)
        if self.translation is not None:
            values[:3] = self.translation
        if self.rotation is not None:
            values[3:] = self.rotation
        return values


@dataclass(frozen=True)
class ComplianceConfig:
    task: Stiffness = field(default_factory=Stiffness)
    reset: Stiffness = field(default_factory=Stiffness)

    def __post_init__(self) -> None:
        for key, value in self.given().items():
            least, most, unit = _RANGES[key.rpartition(".")[2]]
            inside = np.shape(value) in ((), (3,)) and least <= np.min(value) and np.max(value) <= most
            require(bool(inside), key, value, f"a number from {least} to {most} {unit}, or three for x, y and z")

    def given(self) -> dict[str, float | tuple[float, float, float]]:
        """The values that are set, by their keys."""
        return {
            f"robot.compliance.{phase}.{part}": value
            for phase in PHASES
            for part in _RANGES
            if (value := getattr(getattr(self, phase), part)) is not None
        }

    def require_isotropic(self, controller: str) -> None:
        for key, value in self.given().items():
            require(np.ptp(value) == 0, key, value, f"one number, since {controller} has one stiffness for all axes")

    def require_unset(self, reason: str) -> None:
        for key, value in self.given().items():
            require(False, key, value, f"null, since {reason}")
