"""The variations that `sim.randomise` and `sim.shift` draw.

A range is (lowest, highest). Every range of `_HELD_OUT` lies outside its twin in `_USUAL`, which holds the
plain value.
"""

import colorsys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import Episode, derive_seed
from vla_rl_sims.tabletop.scene import plain_colours
from vla_rl_sims.tabletop.variation import Offset, Variation, Vector

Range = tuple[float, float]


@dataclass(frozen=True)
class _Looks:
    """Hues, turns and moves are sizes, in degrees and metres, whose direction is random. The rest are factors."""

    prop: tuple[Range, Range, Range]  # hue, saturation and value; small, since instructions name these colours
    furniture: tuple[Range, Range, Range]
    light_turn: Range
    light_gain: Range
    ambient_gain: Range
    camera_move: Range  # the wrist camera, which is so much nearer, moves a quarter as far
    camera_turn: Range


_USUAL = _Looks(
    prop=((0, 5), (0.9, 1.1), (0.9, 1.1)),
    furniture=((0, 20), (0.6, 1.2), (0.8, 1.2)),
    light_turn=(0, 20),
    light_gain=(0.8, 1.2),
    ambient_gain=(0.85, 1.1),
    camera_move=(0, 0.015),
    camera_turn=(0, 1.5),
)
_HELD_OUT = _Looks(
    prop=((5.5, 7.5), (0.78, 0.88), (0.84, 0.89)),
    furniture=((90, 180), (0.1, 0.3), (0.5, 0.75)),  # nearly grey, so that it hides no prop
    light_turn=(25, 40),
    light_gain=(0.66, 0.78),
    ambient_gain=(1.15, 1.3),
    camera_move=(0.02, 0.03),
    camera_turn=(2, 3),
)
_FURNITURE = ("table", "floor")
_FRICTION, _MASS = (0.6, 1.4), (0.5, 3.0)
_NOISE = {"pixel_noise": (0.0, 8.0), "position_noise": (0.0, 0.001), "angle_noise": (0.0, 0.005)}


def draw_variation(episode: Episode, kinds: Collection[str], shift: str | None, max_delay_s: float) -> Variation:
    """Each kind has its own stream, so its values depend neither on the other kinds nor on the layout."""
    looks = dict.fromkeys(kinds, _USUAL)
    if shift == "vision":
        looks |= dict.fromkeys(("colours", "lights", "camera"), _HELD_OUT)
    values: dict[str, Any] = {}
    for kind, ranges in looks.items():
        values |= _DRAWS[kind](np.random.default_rng(derive_seed(kind, episode.start_seed)), ranges)
    values["delay_s"] = max_delay_s * values.pop("delay_share", 0.0)
    return Variation(**values, outskirts=shift == "layout")


def _colours(rng: np.random.Generator, looks: _Looks) -> dict[str, Any]:
    colours = {}
    for name, plain in plain_colours().items():
        hue, saturation, value = colorsys.rgb_to_hsv(*plain)
        turn, paler, darker = (rng.uniform(*each) for each in (looks.furniture if name in _FURNITURE else looks.prop))
        hue += (turn if rng.random() < 0.5 else -turn) / 360
        colours[name] = colorsys.hsv_to_rgb(hue % 1, min(saturation * paler, 1.0), min(value * darker, 1.0))
    return {"colours": colours}


def _lights(rng: np.random.Generator, looks: _Looks) -> dict[str, Any]:
    return {
        "light_turn": _any_way(rng, np.radians(rng.uniform(*looks.light_turn))),
        "light_gain": tuple(rng.uniform(*looks.light_gain, size=3).tolist()),
        "ambient_gain": rng.uniform(*looks.ambient_gain),
    }


def _camera(rng: np.random.Generator, looks: _Looks) -> dict[str, Any]:
    def offset(share: float) -> Offset:
        move, turn = share * rng.uniform(*looks.camera_move), np.radians(rng.uniform(*looks.camera_turn))
        return Offset(_any_way(rng, move), _any_way(rng, turn))

    return {"cameras": {"scene": offset(1.0), "wrist": offset(0.25)}}


def _any_way(rng: np.random.Generator, length: float) -> Vector:
    direction = rng.normal(size=3)
    x, y, z = (length * direction / np.linalg.norm(direction)).tolist()
    return x, y, z


_DRAWS: dict[str, Callable[[np.random.Generator, _Looks], dict[str, Any]]] = {
    "colours": _colours,
    "lights": _lights,
    "camera": _camera,
    "friction": lambda rng, _: {"friction": rng.uniform(*_FRICTION)},
    "mass": lambda rng, _: {"mass": rng.uniform(*_MASS)},
    "delay": lambda rng, _: {"delay_share": rng.random()},
    "noise": lambda rng, _: {name: rng.uniform(*sizes) for name, sizes in _NOISE.items()},
}
