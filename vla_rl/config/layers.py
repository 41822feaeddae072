"""Lay one set of values over another, and check that this keeps the safety limits written for a real arm."""

from collections.abc import Mapping
from typing import Any

from vla_rl.config.text import YamlScalar
from vla_rl.config.values import convert, unpack
from vla_rl.contracts import InputError

_ROBOT_PARTS = ("action", "safety", "gripper", "reset", "scene", "pace", "compliance", "teleop")


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the layers merged key by key within each section. A later layer wins."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, section in layer.items():
            if section is None or section == YamlScalar(""):  # a heading with nothing under it
                section = {} if name not in ("seed", "device") else section
            below = merged.get(name)
            both = isinstance(below, dict) and isinstance(section, dict)
            merged[name] = _overlay_section(merged[name], section, name) if both else section
    return merged


def _overlay_section(below: Mapping[str, Any], above: Mapping[str, Any], section: str) -> dict[str, Any]:
    """A table replaces the one below, but a robot's parts merge: setting one limit must not drop the others."""
    joined = {
        key: value
        for key, value in below.items()
        if not any(str(key).startswith(f"{table}.") for table in above if table not in _ROBOT_PARTS)
    }
    for key, value in above.items():
        if key in _ROBOT_PARTS:
            value = unpack(value, f"{section}.{key}")
            if isinstance(value, dict):
                for entry in value:  # `safety.dry_run` below must not outlive `safety: {dry_run: ...}` above
                    joined.pop(f"{key}.{entry}", None)
            if isinstance(below.get(key), dict) and (isinstance(value, dict | None) or value == YamlScalar("")):
                value = below[key] | (value if isinstance(value, dict) else {})
        joined[key] = value
    return joined


def check_limits(chosen: Any, recipe: Any, final: Any) -> None:
    """Refuse layers that would drop a real arm's safety limits, or give it those of the virtual one.

    Each argument is a `robot` section: `chosen` from the group's file or the resumed run, `recipe` from the recipe, and
    `final` from all layers together.
    """
    chosen, recipe, final = (each if isinstance(each, dict) else {} for each in (chosen, recipe, final))
    if _is_virtual(final):
        return
    if any(_is_virtual(layer) and layer.get("safety") for layer in (chosen, recipe)):
        raise InputError(
            "These settings hold safety limits that were written for the virtual Franka, and must not drive a real "
            "arm. Choose robot=franka_ros1, franka_ros2 or franka_direct, with a recipe that has no `virtual: true`."
        )
    kept = {*_limits(final), *(key.removeprefix("safety.") for key in final)}
    if dropped := [key for key in _limits(recipe) if key not in kept]:
        raise InputError(
            f"The recipe's robot is of another class, so its robot.safety.{dropped[0]} would be dropped. "
            "Name the robot in the recipe instead of on the command line."
        )


def _limits(section: dict[str, Any]) -> dict[str, Any]:
    limits = unpack(section.get("safety"), "robot.safety")
    return limits if isinstance(limits, dict) else {}


def _is_virtual(section: dict[str, Any]) -> bool:
    return bool(convert(section.get("virtual", False), bool, "robot.virtual"))
