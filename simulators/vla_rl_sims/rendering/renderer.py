"""The renderer's Python side: reads a model once, then draws its cameras."""

import math
from collections.abc import Collection
from typing import NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.rendering.geometry import background_of, colours_of, triangles_of
from vla_rl_sims.rendering.raster import find_surfaces, shade
from vla_rl_sims.rendering.shapes import PLANE

_ENDLESS = 1e4  # metres


class Lighting(NamedTuple):
    colours: np.ndarray  # RGBA [ngeom, 4]
    background: np.ndarray
    ambient: np.ndarray
    headlight: np.ndarray
    diffuse: np.ndarray  # [nlight, 3]
    directional: np.ndarray  # [nlight]


class Renderer:
    """Draws the primitives, meshes and height fields in `groups` through perspective cameras.

    Surfaces are opaque and matte, with no shadows; a texture counts as its mean colour. Poses are read
    from `data`, so run `mj_kinematics`, `mj_comPos` and `mj_camlight` (or `mj_forward`) first.
    """

    def __init__(self, model: mujoco.MjModel, groups: Collection[int] = (0, 1, 2)) -> None:
        self._model = model
        colours = colours_of(model)
        self.visible = np.flatnonzero(np.isin(model.geom_group, list(groups)) & (colours[:, 3] > 0))
        triangles, spans = triangles_of(model, self.visible)
        bounds = model.geom_aabb.copy()
        for plane in np.flatnonzero(model.geom_type == PLANE):
            bounds[plane] = 0, 0, 0, *(half or _ENDLESS for half in model.geom_size[plane, :2]), 0
        self._geometry = self.visible, model.geom_type, model.geom_size, bounds, spans, triangles
        self.near = float(model.vis.map.znear * model.stat.extent)

        headlight, active = model.vis.headlight, model.light_active[:, None].astype(np.float64)
        lit = headlight.active != 0  # a flag in MuJoCo 3, and not always 1 in MuJoCo 4
        if hasattr(model, "light_type"):  # from MuJoCo 3.3.3
            directional = model.light_type == int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        else:
            directional = model.light_directional.astype(bool)
        self.lighting = Lighting(
            colours,
            background_of(model),
            (active * model.light_ambient).sum(axis=0) + lit * headlight.ambient,
            lit * headlight.diffuse.astype(np.float64),
            active * model.light_diffuse,
            directional,
        )

    def render(self, data: mujoco.MjData, camera: int, height: int, width: int) -> np.ndarray:
        """Upright uint8 RGB `[height, width, 3]`."""
        surfaces, geoms = self.surfaces(data, camera, height, width)
        pose = data.cam_xpos[camera], data.cam_xmat[camera]
        lights = data.light_xpos, data.light_xdir
        return shade(surfaces, geoms, *self.lighting, *lights, *pose, self.focal(camera, height))

    def surfaces(self, data: mujoco.MjData, camera: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Per pixel: (depth, normal) `[height, width, 4]`, and the geom's id `[height, width]` or -1."""
        poses = data.geom_xpos, data.geom_xmat, data.cam_xpos[camera], data.cam_xmat[camera]
        return find_surfaces(*self._geometry, *poses, self.near, self.focal(camera, height), height, width)

    def focal(self, camera: int, height: int) -> float:
        """In pixels."""
        return height / 2 / math.tan(math.radians(self._model.cam_fovy[camera]) / 2)
