"""A joystick's axes and buttons as motion and words, for a ROS topic and for a device alike. It runs on Python 3.8."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vla_rl.contracts import require, unknown
from vla_rl_robot.driver import WORDS
from vla_rl_robot.safety.messages import vector

_CENTRE = 0.1


def check_mapping(prefix: str, axes: Any, scales: Any, buttons: Mapping[str, Any]) -> None:
    """Refuse bad values of the keys `{prefix}axes`, `{prefix}scales` and `{prefix}buttons`."""
    six = isinstance(axes, (list, tuple)) and len(axes) == 6 and all(each is None or _index(each) for each in axes)
    require(six, f"{prefix}axes", axes, "six axes, each a number from 0 or null")
    require(vector(scales, 6) is not None, f"{prefix}scales", scales, "six numbers")
    for word, button in buttons.items():
        if word not in WORDS:
            raise unknown(f"word in {prefix}buttons", word, WORDS)
        require(_index(button), f"{prefix}buttons.{word}", button, "a button's number, from 0")


class Joystick:
    """Maps axes and buttons, each once it has been seen at rest: a trigger rests at ±1, and a button may be jammed.

    Args:
        prefix: of the keys that gave the mapping, for errors.
        axes: the device's axis for x, y, z, roll, pitch and yaw; None for none.
        scales: of the same six.
        buttons: by word.
        dead_zone: the share of an axis's travel that is no motion. Motion rises from zero at its edge.
    """

    def __init__(
        self,
        prefix: str,
        axes: Sequence[int | None],
        scales: Sequence[float],
        buttons: Mapping[str, int],
        say: Callable[[str], None],
        dead_zone: float = 0.0,
    ) -> None:
        self._prefix, self._axes, self._scales, self._buttons = prefix, axes, np.array(scales, float), buttons
        self._say, self._dead_zone = say, dead_zone
        self._up = {"stop"}  # which counts at once: a joystick may be silent until its first press
        self._centred = np.zeros(6, bool)

    def update(self, axes: Sequence[float], buttons: Sequence[int]) -> np.ndarray:
        """Say the words of the buttons that went down, and return the motion `[6]`.

        Raises a ValueError if the mapping names an axis or a button that is not there.
        """
        down = {word: buttons[index] for word, index in self._buttons.items() if index < len(buttons)}
        pressed = [word for word in down if down[word] and word in self._up]
        self._up = {word for word in down if not down[word]}
        for word in ["stop"] if "stop" in pressed else pressed:
            self._say(word)
        if len(down) < len(self._buttons) or any(each >= len(axes) for each in self._axes if each is not None):
            keys = f"{self._prefix}axes and {self._prefix}buttons"
            raise ValueError(f"it has {len(axes)} axes and {len(buttons)} buttons. See {keys}.")
        values = np.array([0.0 if each is None else axes[each] for each in self._axes])
        self._centred |= np.abs(values) < max(_CENTRE, self._dead_zone)
        travel = np.maximum(np.abs(values) - self._dead_zone, 0.0) / (1 - self._dead_zone)
        return np.where(self._centred, np.sign(values) * travel, 0.0) * self._scales


def _index(value: object) -> bool:
    return type(value) is int and value >= 0
