"""A suite's MuJoCo model, and the variations of it that `sim.randomise` and `sim.shift` sample."""

import colorsys
import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.contracts import Episode, derive_seed, unknown
from vla_rl_sims.tabletop.suites import CUBES, PLACES, ROBOT_JOINTS, SUITES
from vla_rl_sims.tabletop.variation import CAMERAS, Offset, Variation, Vector

_COLOURED = (*CUBES, *PLACES, "peg", "table", "floor")

Range = tuple[float, float]  # lowest, highest

_FURNITURE = ("table", "floor")
_FRICTION, _MASS = (0.6, 1.4), (0.5, 3.0)
_NOISE = {"pixel_noise": (0.0, 8.0), "position_noise": (0.0, 0.001), "angle_noise": (0.0, 0.005)}


@cache
def plain_model(suite: str) -> mujoco.MjModel:
    """Return the suite's model. All slots of a process share it, since layouts are in `MjData`. Do not change it."""
    scene = Path(__file__).with_name("scene.xml").read_text(encoding="utf-8")
    model = mujoco.MjModel.from_xml_string(scene.replace("<!-- props -->", SUITES[suite].props()))
    model.opt.timestep = SUITES[suite].timestep
    return model


@cache
def plain_colours() -> dict[str, Vector]:
    """Return the RGB of everything that a variation may recolour, in any suite."""
    found = {name: plain_model(suite).geom_rgba[geoms[0]] for suite in SUITES for name, geoms in _geoms(suite).items()}
    return {name: tuple(found[name][:3].tolist()) for name in _COLOURED}


def varied_model(suite: str, variation: Variation, scratch: mujoco.MjData) -> mujoco.MjModel:
    """Return a copy of the suite's model with `variation` applied. `scratch` is overwritten."""
    model = copy.copy(plain_model(suite))
    for name, colour in variation.colours.items():
        if name not in _COLOURED:
            raise unknown("tabletop colour", name, _COLOURED)
        model.geom_rgba[_geoms(suite).get(name, []), :3] = colour
    mujoco.mju_rotVecQuat(model.light_dir[0], model.light_dir[0].copy(), _turned([1, 0, 0, 0], variation.light_turn))
    model.light_diffuse[0] *= variation.light_gain
    model.vis.headlight.ambient[:] *= variation.ambient_gain
    for role, offset in variation.cameras.items():
        if role not in CAMERAS:
            raise unknown("tabletop camera", role, CAMERAS)
        camera, move = model.camera(role), np.empty(3)
        mujoco.mju_rotVecQuat(move, np.array(offset.move, float), camera.quat)
        camera.pos[:], camera.quat[:] = camera.pos + move, _turned(camera.quat, offset.turn)
    model.geom_friction[:, 0] *= variation.friction
    if variation.mass != 1:
        props, extent = model.jnt_bodyid[ROBOT_JOINTS:], model.stat.extent
        model.body_mass[props] *= variation.mass
        model.body_inertia[props] *= variation.mass
        mujoco.mj_setConst(model, scratch)  # the solver's weights follow from the masses
        model.stat.extent = extent  # which mj_setConst guesses anew, and the cameras' near plane depends on
    return model


@cache
def _geoms(suite: str) -> dict[str, list[int]]:
    model = plain_model(suite)
    geoms: dict[str, list[int]] = {}
    for geom in range(model.ngeom):
        geoms.setdefault(model.geom(geom).name.partition(".")[0], []).append(geom)
    return geoms


def _turned(quaternion: np.ndarray | list[float], turn: Vector) -> np.ndarray:
    """Return a wxyz quaternion, rotated about its own axes by the rotation vector `turn`."""
    result = np.array(quaternion, float)
    mujoco.mju_quatIntegrate(result, np.array(turn, float), 1.0)
    return result


@dataclass(frozen=True)
class _VisualRanges:
    """Hues, turns and moves are magnitudes in degrees and metres, with a random direction. The rest are factors."""

    prop: tuple[Range, Range, Range]  # hue, saturation and value; small, since instructions name these colours
    furniture: tuple[Range, Range, Range]
    light_turn: Range
    light_gain: Range
    ambient_gain: Range
    camera_move: Range  # the wrist camera, which is so much nearer, moves a quarter as far
    camera_turn: Range


# Every range of `_HELD_OUT` lies outside the same range of `_USUAL`, which holds the plain value.
_USUAL = _VisualRanges(
    prop=((0, 5), (0.9, 1.1), (0.9, 1.1)),
    furniture=((0, 20), (0.6, 1.2), (0.8, 1.2)),
    light_turn=(0, 20),
    light_gain=(0.8, 1.2),
    ambient_gain=(0.85, 1.1),
    camera_move=(0, 0.015),
    camera_turn=(0, 1.5),
)
_HELD_OUT = _VisualRanges(
    prop=((5.5, 7.5), (0.78, 0.88), (0.84, 0.89)),
    furniture=((90, 180), (0.1, 0.3), (0.5, 0.75)),  # nearly grey, so that it hides no prop
    light_turn=(25, 40),
    light_gain=(0.66, 0.78),
    ambient_gain=(1.15, 1.3),
    camera_move=(0.02, 0.03),
    camera_turn=(2, 3),
)


def draw_variation(episode: Episode, kinds: Collection[str], shift: str | None, max_delay_s: float) -> Variation:
    """Sample the episode's variation. Each kind has its own stream, independent of the others and of the layout."""
    chosen = dict.fromkeys(kinds, _USUAL)
    if shift == "vision":
        chosen |= dict.fromkeys(("colours", "lights", "camera"), _HELD_OUT)
    values: dict[str, Any] = {}
    for kind, ranges in chosen.items():
        values |= _DRAWS[kind](np.random.default_rng(derive_seed(kind, episode.start_seed)), ranges)
    values["delay_s"] = max_delay_s * values.pop("delay_share", 0.0)
    return Variation(**values, outskirts=shift == "layout")


def _colours(rng: np.random.Generator, ranges: _VisualRanges) -> dict[str, Any]:
    colours = {}
    for name, plain in plain_colours().items():
        hue, saturation, value = colorsys.rgb_to_hsv(*plain)
        turn, paler, darker = (rng.uniform(*each) for each in (ranges.furniture if name in _FURNITURE else ranges.prop))
        hue += (turn if rng.random() < 0.5 else -turn) / 360
        colours[name] = colorsys.hsv_to_rgb(hue % 1, min(saturation * paler, 1.0), min(value * darker, 1.0))
    return {"colours": colours}


def _lights(rng: np.random.Generator, ranges: _VisualRanges) -> dict[str, Any]:
    return {
        "light_turn": _random_direction(rng, np.radians(rng.uniform(*ranges.light_turn))),
        "light_gain": tuple(rng.uniform(*ranges.light_gain, size=3).tolist()),
        "ambient_gain": rng.uniform(*ranges.ambient_gain),
    }


def _camera(rng: np.random.Generator, ranges: _VisualRanges) -> dict[str, Any]:
    def offset(share: float) -> Offset:
        move, turn = share * rng.uniform(*ranges.camera_move), np.radians(rng.uniform(*ranges.camera_turn))
        return Offset(_random_direction(rng, move), _random_direction(rng, turn))

    return {"cameras": {"scene": offset(1.0), "wrist": offset(0.25)}}


def _random_direction(rng: np.random.Generator, length: float) -> Vector:
    direction = rng.normal(size=3)
    x, y, z = (length * direction / np.linalg.norm(direction)).tolist()
    return x, y, z


_DRAWS: dict[str, Callable[[np.random.Generator, _VisualRanges], dict[str, Any]]] = {
    "colours": _colours,
    "lights": _lights,
    "camera": _camera,
    "friction": lambda rng, _: {"friction": rng.uniform(*_FRICTION)},
    "mass": lambda rng, _: {"mass": rng.uniform(*_MASS)},
    "delay": lambda rng, _: {"delay_share": rng.random()},
    "noise": lambda rng, _: {name: rng.uniform(*sizes) for name, sizes in _NOISE.items()},
}
