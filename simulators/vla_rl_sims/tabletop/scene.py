"""A suite's MuJoCo model, plain or varied."""

import copy
from functools import cache
from pathlib import Path

import mujoco
import numpy as np

from vla_rl.contracts import unknown
from vla_rl_sims.tabletop.settings import CAMERAS
from vla_rl_sims.tabletop.suites import CUBES, PLACES, ROBOT_JOINTS, SUITES
from vla_rl_sims.tabletop.variation import Variation, Vector

_COLOURED = (*CUBES, *PLACES, "peg", "table", "floor")


@cache
def plain_model(suite: str) -> mujoco.MjModel:
    """Layouts live in `MjData`, so all slots of a process share this model. Nothing may change it."""
    scene = Path(__file__).with_name("scene.xml").read_text(encoding="utf-8")
    model = mujoco.MjModel.from_xml_string(scene.replace("<!-- props -->", SUITES[suite].props()))
    model.opt.timestep = SUITES[suite].timestep
    return model


@cache
def plain_colours() -> dict[str, Vector]:
    """The RGB of everything that a variation may paint, in any suite."""
    found = {name: plain_model(suite).geom_rgba[geoms[0]] for suite in SUITES for name, geoms in _geoms(suite).items()}
    return {name: tuple(found[name][:3].tolist()) for name in _COLOURED}


def varied_model(suite: str, variation: Variation, scratch: mujoco.MjData) -> mujoco.MjModel:
    """A model of its own for one episode. `scratch` is overwritten."""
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
    """A wxyz quaternion, turned about its own axes."""
    result = np.array(quaternion, float)
    mujoco.mju_quatIntegrate(result, np.array(turn, float), 1.0)
    return result
