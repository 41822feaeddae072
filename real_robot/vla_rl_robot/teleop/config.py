"""The `robot.teleop.*` settings."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TeleopConfig:
    device: str | None = None
