"""The `robot.scene.*` settings, which describe the virtual Franka."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vla_rl.contracts.errors import require


@dataclass(frozen=True)
class SceneConfig:
    """Of the virtual Franka. The first two are the tabletop simulator's."""

    randomise: Any = False
    shift: str | None = None
    rig: int | None = None  # every episode has the variation drawn for this number, as in one lab; null: its own
    delay_s: float | None = None  # of every command, in place of a drawn one

    def __post_init__(self) -> None:
        require(0 <= (self.delay_s or 0) <= 1, "robot.scene.delay_s", self.delay_s, "from 0 to 1")
