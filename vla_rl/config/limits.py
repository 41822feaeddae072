"""Layering settings must never leave a real arm with other limits than those written for it."""

from typing import Any

from vla_rl.config.values import convert, unpack
from vla_rl.contracts import InputError


def check_limits(chosen: Any, recipe: Any, final: Any) -> None:
    """Each is a `robot` section: of the group or the resumed run, of the recipe, and of all layers together."""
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
