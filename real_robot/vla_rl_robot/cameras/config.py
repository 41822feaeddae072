"""The settings of one camera."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from vla_rl.contracts import InputError, require, unknown

FITS = ("crop", "pad")
_FLAGS = ("swap_red_blue", "upside_down", "mirrored")
_LONGEST_DELAY_S = 5.0


@dataclass(frozen=True)
class CameraConfig:
    source: str  # a topic; without ROS a device's number or path, or realsense:SERIAL
    swap_red_blue: bool = False  # for a source that names its channel order wrongly
    upside_down: bool = False  # mounted so: turned by 180°
    mirrored: bool = False
    crop: tuple[int, int, int, int] | None = None  # left, top, right, bottom, in pixels of the upright frame
    fit: str = "crop"  # a frame of another shape than the image keeps its middle, or with "pad" gets black bars
    delay_s: float = 0.0  # by which a frame is older than its stamp

    @classmethod
    def of(cls, role: str, value: Any, fit: str = "crop") -> CameraConfig:
        """From a source, or from a table of the fields. `fit` is `robot.image_fit`, for a table that has none."""
        key, values = f"robot.cameras.{role}", value if isinstance(value, dict) else {"source": value}
        names = [each.name for each in fields(cls)]
        for name, given in values.items():
            if name not in names:
                raise unknown("key", f"{key}.{name}", [f"{key}.{each}" for each in names])
            require(name not in _FLAGS or isinstance(given, bool), f"{key}.{name}", given, "true or false")
        if not isinstance(values.get("source"), (str, int)) or values["source"] == "":
            raise InputError(f"{key} names no source. Set {key}=TOPIC_OR_DEVICE, or {key}.source beside other keys.")
        for name, given in (("robot.image_fit", fit), (f"{key}.fit", values.get("fit", fit))):
            if given not in FITS:
                raise unknown(name, given, FITS)
        delay_s = values.get("delay_s", 0.0)
        in_range = type(delay_s) in (int, float) and 0 <= delay_s <= _LONGEST_DELAY_S
        require(in_range, f"{key}.delay_s", delay_s, f"from 0 to {_LONGEST_DELAY_S:g} seconds")
        parsed = {"source": str(values["source"]), "crop": _crop(f"{key}.crop", values.get("crop"))}
        return cls(**{"fit": fit, **values, **parsed, "delay_s": float(delay_s)})


def _crop(key: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    whole = isinstance(given, (list, tuple)) and len(given) == 4 and all(type(each) is int for each in given)
    ordered = whole and 0 <= given[0] < given[2] and 0 <= given[1] < given[3]
    require(ordered, key, given, "[left,top,right,bottom] in whole pixels from the top left corner")
    return tuple(given)
