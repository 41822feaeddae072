"""How an episode's world differs from the plain one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Vector = tuple[float, float, float]
_ZERO = (0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Offset:
    """A camera's displacement in metres, and its turn as a rotation vector. Both are on the camera's own axes."""

    move: Vector = _ZERO
    turn: Vector = _ZERO


@dataclass(frozen=True)
class Variation:
    """Plain values, drawn or chosen. The defaults change nothing."""

    colours: Mapping[str, Vector] = field(default_factory=dict)  # RGB in [0, 1] of any of `scene.plain_colours()`
    light_turn: Vector = _ZERO  # a rotation vector
    light_gain: Vector = (1.0, 1.0, 1.0)  # of the lamp's red, green and blue
    ambient_gain: float = 1.0
    cameras: Mapping[str, Offset] = field(default_factory=dict)  # by role
    friction: float = 1.0  # a factor on every sliding friction
    mass: float = 1.0  # a factor on the cubes and the peg
    delay_s: float = 0.0  # until the controller gets an action; rounded to physics steps
    pixel_noise: float = 0.0  # standard deviations: of 255 levels,
    position_noise: float = 0.0  # of metres,
    angle_noise: float = 0.0  # and of radians
    outskirts: bool = False  # the props start around their usual area


PLAIN = Variation()
