"""How stiff the arm's impedance controller is during the task and during a reset."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stiffness:
    """None leaves a value as the controller has it."""

    translation: float | None = None  # N/m
    rotation: float | None = None  # Nm/rad


@dataclass(frozen=True)
class ComplianceConfig:
    task: Stiffness = field(default_factory=Stiffness)
    reset: Stiffness = field(default_factory=Stiffness)
