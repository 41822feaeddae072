"""The passes that make a frame: opaque items, one mirror, then transparent items."""

from collections.abc import Collection
from typing import NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.lighting import Lights
from vla_rl_sims.rendering.textured.painting import paint
from vla_rl_sims.rendering.textured.raster import choose_levels, rasterise
from vla_rl_sims.rendering.textured.scenery import OPAQUE, Assets, Items, Scenery
from vla_rl_sims.rendering.textured.shading import COLOUR, backdrop, light_surfaces
from vla_rl_sims.rendering.textured.snapshot import Snapshot
from vla_rl_sims.rendering.textured.view import View

_DETAIL = 0.5  # pixels by which a simplified mesh may be off
_DETAIL_IN_MIRROR = 2.0
_RUN = 0.08  # radians over which pixels may share their mipmap levels
_FOUR_SAMPLES = (0.375, 0.875, 0.125, 0.625), (0.875, 0.625, 0.375, 0.125)  # OpenGL's x and y, with y downwards
_CENTRE = (0.5,) * 4, (0.5,) * 4
_TO_SKY = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # its cube map has y up
_NOTHING = backdrop()


class _Layer(NamedTuple):
    """Rasterised items: those in view, and the triangle of theirs that each sample sees."""

    items: Items
    levels: np.ndarray
    to_screen: np.ndarray
    optics: np.ndarray
    eye: np.ndarray
    seen: np.ndarray
    longest_run: int

    def starts(self) -> np.ndarray:
        """The number of each item's first triangle, and one past the last item's."""
        return np.cumsum(np.append(1, self.levels[:, 3]))


class TexturedRenderer:
    """Draws the geoms in `groups`, and the sites, as MuJoCo's OpenGL does, but with no shadows.

    Meshes, textures and the rest of the materials and lights are read once, here. A frame depends on its snapshot
    alone, so one renderer serves any number of `MjData`.
    """

    def __init__(
        self, model: mujoco.MjModel, groups: Collection[int] = (0, 1, 2), assets: Assets | None = None
    ) -> None:
        self._model = model
        self._scenery, self._lights = Scenery(model, groups, assets or Assets(model)), Lights(model)
        orthographic = model.cam_projection if hasattr(model, "cam_projection") else model.cam_orthographic
        self._orthographic = orthographic.copy()
        self._near = float(model.vis.map.znear * model.stat.extent)
        self._far = float(model.vis.map.zfar * model.stat.extent)

    def follow(self, model: mujoco.MjModel) -> None:
        """Let go of the model, and `capture` from one that differs from it only in meshes and textures."""
        self._model = model

    def capture(self, data: mujoco.MjData) -> Snapshot:
        """Poses as `mj_forward` left them, with the model's present colours and sizes."""
        return Snapshot.of(self._model, data)

    def draw(self, snapshot: Snapshot, camera_id: int, height: int, width: int) -> np.ndarray:
        """Upright uint8 RGB `[height, width, 3]`."""
        view, items = self._view(snapshot, camera_id, height, width), self._scenery.items(snapshot)
        lights = self._lights.placed(snapshot.light_positions, snapshot.light_directions, view.matrix[:3, 2])
        is_opaque = items.materials[:, COLOUR, 3] >= OPAQUE
        opaque = items.only(np.flatnonzero(is_opaque))
        opaque.materials[:, COLOUR, 3] = 1
        image, nearness = np.zeros((height, view.width, 3), np.uint8), self._empty(view)
        layer = self._rasterise(opaque, view, nearness)
        sky = backdrop(self._scenery.sky, view.rays @ _TO_SKY)
        self._paint(layer, lights, image, sky)
        if self._scenery.mirror in layer.items.ids.tolist():
            self._reflect(opaque, layer, view, lights, image)
        if not is_opaque.all():
            self._blend(items.only(np.flatnonzero(~is_opaque)), view, lights, nearness, image)
        return np.ascontiguousarray(image[:, :width])

    def segment(self, snapshot: Snapshot, camera_id: int, height: int, width: int) -> np.ndarray:
        """The geom at each pixel's centre `[height, width]`, or -1. Transparent geoms count, and sites do not."""
        view, items = self._view(snapshot, camera_id, height, width), self._scenery.items(snapshot)
        geoms = items.only(np.flatnonzero(items.ids < self._model.ngeom))
        layer = self._rasterise(geoms, view, self._empty(view), _CENTRE)
        return np.append(-1, layer.items.ids)[np.searchsorted(layer.starts(), layer.seen[:, :width, 0], side="right")]

    def _view(self, snapshot: Snapshot, camera_id: int, height: int, width: int) -> View:
        if not 0 <= camera_id < self._model.ncam:
            raise ValueError(f"There is no camera {camera_id}: the model has {self._model.ncam}, counted from 0.")
        if self._orthographic[camera_id]:
            raise ValueError(f"Camera {camera_id} is orthographic, and this renderer draws only in perspective.")
        if height < 1 or width < 1:
            raise ValueError(f"A picture of {height} x {width} pixels is empty: both must be at least 1.")
        return View.of(snapshot, camera_id, int(height), int(width), self._near)

    def _empty(self, view: View) -> np.ndarray:
        return np.full((view.height, view.width, 4), 1 / self._far, np.float32)

    def _rasterise(self, items: Items, view: View, nearness: np.ndarray, samples: tuple = _FOUR_SAMPLES) -> _Layer:
        shapes, eye = self._scenery.shapes, view.eye.astype(np.float32)
        to_screen = (items.poses @ view.matrix).astype(np.float32)
        detail = _DETAIL if view.winding > 0 else _DETAIL_IN_MIRROR
        sight = eye, view.height, view.width, detail / view.focal, view.corner_cosine
        chosen = choose_levels(shapes.boxes, shapes.spans, shapes.errors, items.shapes, items.poses, to_screen, *sight)
        shown = np.flatnonzero(chosen >= 0)
        levels, to_screen = shapes.levels.take(chosen[shown], axis=0), to_screen.take(shown, axis=0)
        optics, seen = np.array([*samples, (*view.ceiling, 0)], np.float32), np.zeros(nearness.shape, np.float32)
        rasterise(shapes.points, shapes.faces, levels, to_screen, optics, view.near, view.winding, nearness, seen)
        return _Layer(items.only(shown), levels, to_screen, optics, eye, seen, max(int(view.focal * _RUN), 4))

    def _paint(
        self, layer: _Layer, lights: np.ndarray, image: np.ndarray, behind: np.ndarray = _NOTHING, covers: bool = True
    ) -> None:
        shapes, items = self._scenery.shapes, layer.items
        geometry = shapes.points, shapes.normals, shapes.faces, layer.levels, items.poses, layer.to_screen
        surfaces, slots = light_surfaces(*geometry, items.materials, lights, layer.eye, behind, layer.seen)
        canvas = np.ascontiguousarray(image)
        paint(surfaces, slots, *self._scenery.textures, layer.optics, layer.seen, layer.longest_run, covers, canvas)
        if canvas is not image:
            image[:] = canvas

    def _reflect(self, opaque: Items, layer: _Layer, view: View, lights: np.ndarray, image: np.ndarray) -> None:
        """Add what the reflective plane, or the top of the reflective box, mirrors."""
        mirror = self._scenery.mirror
        index = int(np.searchsorted(layer.items.ids, mirror))
        pose, box = layer.items.poses[index], self._scenery.shapes.boxes[layer.items.shapes[index]]
        top = np.array([box[0] + box[1] * (0, 0, 1, 0), box[1] * (1, 1, 0, 0)])
        if (window := view.window_round(top, pose)) is None:
            return
        normal = pose[2, :3] / np.linalg.norm(pose[2, :3])
        reflected = view.through(window).mirrored(pose[3, :3] + pose[2, :3] * top[0, 2], normal)
        first, stop = layer.starts()[index : index + 2]
        if box[1, 2] > 0:
            stop = first + (stop - first) // 6  # a box's triangles start with its top
        on_mirror = (layer.seen[window] >= first) & (layer.seen[window] < stop)
        if reflected is not None and on_mirror.any():
            others = opaque.only(np.flatnonzero(opaque.ids != mirror))
            others.materials[:, COLOUR, :3] *= self._scenery.reflectance
            nearness = np.where(on_mirror, np.float32(1 / self._far), np.float32(np.inf))
            self._paint(self._rasterise(others, reflected, nearness), lights, image[window], covers=False)

    def _blend(self, items: Items, view: View, lights: np.ndarray, nearness: np.ndarray, image: np.ndarray) -> None:
        """Each item's nearest surface, from the farthest item to the nearest."""
        items.materials[:, COLOUR, 3] = 1 - (1 - items.materials[:, COLOUR, 3]) ** 2  # MuJoCo blends them twice
        distances = np.square(items.poses[:, 3] - view.eye).sum(axis=1).tolist()
        for index in sorted(range(len(distances)), key=distances.__getitem__, reverse=True):
            if window := view.window_round(self._scenery.shapes.boxes[items.shapes[index]], items.poses[index]):
                layer = self._rasterise(items.only([index]), view.through(window), nearness[window].copy())
                self._paint(layer, lights, image[window])
