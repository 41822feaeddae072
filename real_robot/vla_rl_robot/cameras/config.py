"""The settings of one camera."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require, unknown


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
