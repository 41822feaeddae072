"""The passes that make a frame: opaque items, one mirror, then transparent items.

Each pass drops the items that are out of view, chooses each mesh's level of detail, rasterises at OpenGL's four sample
positions, lights the visible triangles at their vertices, and textures the pixels with trilinear mipmaps.
"""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.raster import choose_levels, rasterise
from vla_rl_sims.rendering.textured.scene import OPAQUE, Assets, DrawableScene, DrawItems, Snapshot
from vla_rl_sims.rendering.textured.shading import COLOUR, Lights, backdrop, light_surfaces, paint

_DETAIL = 0.5  # pixels by which a simplified mesh may be off
_DETAIL_IN_MIRROR = 2.0
_RUN = 0.08  # radians over which pixels may share their mipmap levels
_FOUR_SAMPLES = (0.375, 0.875, 0.125, 0.625), (0.875, 0.625, 0.375, 0.125)  # OpenGL's x and y, with y downwards
_CENTRE = (0.5,) * 4, (0.5,) * 4
_TO_SKY = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # its cube map has y up
_NOTHING = backdrop()

_CORNERS = np.array([(*signs, 0) for signs in itertools.product((-1, 1), repeat=3)], np.float32)

Window = tuple[slice, slice]


class _Layer(NamedTuple):
    """Rasterised items: those in view, and the triangle of theirs that each sample sees."""

    items: DrawItems
    levels: np.ndarray
    to_screen: np.ndarray
    sampling: np.ndarray
    eye: np.ndarray
    seen: np.ndarray
    longest_run: int

    def starts(self) -> np.ndarray:
        """Return the number of each item's first triangle, and one past the last item's."""
        return np.cumsum(np.append(1, self.levels[:, 3]))


class View(NamedTuple):
    """A pinhole camera's view of the world, of a window in its picture, or in a mirror."""

    matrix: np.ndarray  # [4, 4]: a world point (x, y, z, 1) times this is (column w, row w, depth w, 0)
    rays: np.ndarray  # [3, 3]: (column, row, 1) times this is a ray's step for each unit of depth
    eye: np.ndarray  # [4]
    height: int
    width: int  # a multiple of 4, for the kernels; the picture is cropped to what was asked for
    focal: float  # pixels
    corner_cosine: float  # of the widest angle between a ray and the camera's axis
    near: float
    ceiling: tuple[float, float, float]  # the greatest 1 / depth that is drawn: d/dx, d/dy, at the top left
    winding: float = 1.0  # -1 in a mirror

    @classmethod
    def of(cls, snapshot: Snapshot, camera: int, height: int, width: int, near: float) -> "View":
        focal = height / 2 / math.tan(math.radians(snapshot.camera_fovy[camera]) / 2)
        rotation = snapshot.camera_rotations[camera].reshape(3, 3)
        matrix, eye = np.zeros((4, 4)), np.array([*snapshot.camera_positions[camera].tolist(), 1])
        matrix[:3, :3] = rotation.dot([[focal, 0, 0], [0, -focal, 0], [-width / 2, -height / 2, -1]])
        matrix[3] = -eye.dot(matrix)
        rays = np.dot([[1, 0, 0], [0, -1, 0], [-width / 2, height / 2, -focal]], rotation.T) / focal
        cosine = focal / math.hypot(focal, height / 2, width / 2)
        return cls(matrix, rays, eye, height, _whole_blocks(width), focal, cosine, near, (0.0, 0.0, 1 / near))

    def window_around(self, box: np.ndarray, pose: np.ndarray) -> Window | None:
        """Return the rows and columns in which a box (centre and half-size) may show, or None if it cannot."""
        to_screen = pose.dot(self.matrix)
        corners = ((box[0] + _CORNERS * box[1]).dot(to_screen) + to_screen[3]).tolist()
        flat = [(x / depth, y / depth) for x, y, depth, _ in corners if depth >= self.near]
        if len(flat) < len(corners):
            return (slice(0, self.height), slice(0, self.width)) if flat else None
        xs, ys = zip(*flat, strict=True)
        left, top, right, bottom = max(min(xs), 0), max(min(ys), 0), min(max(xs), self.width), min(max(ys), self.height)
        if left < right and top < bottom:
            return slice(int(top), math.ceil(bottom)), slice(int(left) & -4, _whole_blocks(math.ceil(right)))
        return None

    def cropped(self, window: Window) -> "View":
        rows, columns = window
        matrix = self.matrix - self.matrix[:, 2:3] * (columns.start, rows.start, 0, 0)
        rays = np.dot([[1, 0, 0], [0, 1, 0], [columns.start, rows.start, 1]], self.rays)
        return self._replace(
            matrix=matrix, rays=rays, height=rows.stop - rows.start, width=columns.stop - columns.start
        )

    def mirrored(self, point: np.ndarray, normal: np.ndarray) -> "View | None":
        """Return the view that the plane at `point` reflects, or None if the camera is behind it."""
        clearance = float((self.eye[:3] - point) @ normal)
        if not clearance > 0:
            return None
        reflection = np.eye(4)
        reflection[:, :3] -= 2 * np.array([*normal, -point.dot(normal)])[:, None] * normal
        return self._replace(
            matrix=reflection.dot(self.matrix),
            rays=self.rays.dot(reflection[:3, :3]),
            eye=self.eye.dot(reflection),
            ceiling=tuple(self.rays.dot(normal) / -clearance),  # the plane's own 1 / depth
            winding=-1.0,
        )


class TexturedRenderer:
    """Draws the geoms in `groups`, and the sites, as MuJoCo's OpenGL does, but with no shadows.

    Meshes, textures and the rest of the materials and lights are read once, here. A frame depends on its snapshot
    alone, so one renderer serves any number of `MjData`.
    """

    def __init__(
        self, model: mujoco.MjModel, groups: Collection[int] = (0, 1, 2), assets: Assets | None = None
    ) -> None:
        self._model = model
        self._scene, self._lights = DrawableScene(model, groups, assets or Assets(model)), Lights(model)
        orthographic = model.cam_projection if hasattr(model, "cam_projection") else model.cam_orthographic
        self._orthographic = orthographic.copy()
        self._near = float(model.vis.map.znear * model.stat.extent)
        self._far = float(model.vis.map.zfar * model.stat.extent)

    def follow(self, model: mujoco.MjModel) -> None:
        """Release the model, and from now on `capture` from `model`, which differs only in meshes and textures."""
        self._model = model

    def capture(self, data: mujoco.MjData) -> Snapshot:
        """Return the poses as `mj_forward` left them, with the model's present colours and sizes."""
        return Snapshot.of(self._model, data)

    def draw(self, snapshot: Snapshot, camera_id: int, height: int, width: int) -> np.ndarray:
        """Return the camera's picture, as upright uint8 RGB `[height, width, 3]`."""
        view, items = self._view(snapshot, camera_id, height, width), self._scene.items(snapshot)
        lights = self._lights.placed(snapshot.light_positions, snapshot.light_directions, view.matrix[:3, 2])
        is_opaque = items.materials[:, COLOUR, 3] >= OPAQUE
        opaque = items.only(np.flatnonzero(is_opaque))
        opaque.materials[:, COLOUR, 3] = 1
        image, inverse_depth = np.zeros((height, view.width, 3), np.uint8), self._empty(view)
        layer = self._rasterise(opaque, view, inverse_depth)
        sky = backdrop(self._scene.sky, view.rays @ _TO_SKY)
        self._paint(layer, lights, image, sky)
        if self._scene.mirror in layer.items.ids.tolist():
            self._reflect(opaque, layer, view, lights, image)
        if not is_opaque.all():
            self._blend(items.only(np.flatnonzero(~is_opaque)), view, lights, inverse_depth, image)
        return np.ascontiguousarray(image[:, :width])

    def segment(self, snapshot: Snapshot, camera_id: int, height: int, width: int) -> np.ndarray:
        """Return the geom at each pixel's centre `[height, width]`, or -1. Transparent geoms count; sites do not."""
        view, items = self._view(snapshot, camera_id, height, width), self._scene.items(snapshot)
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

    def _rasterise(
        self, items: DrawItems, view: View, inverse_depth: np.ndarray, samples: tuple = _FOUR_SAMPLES
    ) -> _Layer:
        shapes, eye = self._scene.shapes, view.eye.astype(np.float32)
        to_screen = (items.poses @ view.matrix).astype(np.float32)
        detail = _DETAIL if view.winding > 0 else _DETAIL_IN_MIRROR
        sight = eye, view.height, view.width, detail / view.focal, view.corner_cosine
        chosen = choose_levels(shapes.boxes, shapes.spans, shapes.errors, items.shapes, items.poses, to_screen, *sight)
        shown = np.flatnonzero(chosen >= 0)
        levels, to_screen = shapes.levels.take(chosen[shown], axis=0), to_screen.take(shown, axis=0)
        sampling, seen = np.array([*samples, (*view.ceiling, 0)], np.float32), np.zeros(inverse_depth.shape, np.float32)
        rasterise(
            shapes.points, shapes.faces, levels, to_screen, sampling, view.near, view.winding, inverse_depth, seen
        )
        return _Layer(items.only(shown), levels, to_screen, sampling, eye, seen, max(int(view.focal * _RUN), 4))

    def _paint(
        self, layer: _Layer, lights: np.ndarray, image: np.ndarray, behind: np.ndarray = _NOTHING, covers: bool = True
    ) -> None:
        shapes, items = self._scene.shapes, layer.items
        geometry = shapes.points, shapes.normals, shapes.faces, layer.levels, items.poses, layer.to_screen
        surfaces, slots = light_surfaces(*geometry, items.materials, lights, layer.eye, behind, layer.seen)
        canvas = np.ascontiguousarray(image)
        paint(surfaces, slots, *self._scene.textures, layer.sampling, layer.seen, layer.longest_run, covers, canvas)
        if canvas is not image:
            image[:] = canvas

    def _reflect(self, opaque: DrawItems, layer: _Layer, view: View, lights: np.ndarray, image: np.ndarray) -> None:
        """Add what the reflective plane, or the top of the reflective box, mirrors."""
        mirror = self._scene.mirror
        index = int(np.searchsorted(layer.items.ids, mirror))
        pose, box = layer.items.poses[index], self._scene.shapes.boxes[layer.items.shapes[index]]
        top = np.array([box[0] + box[1] * (0, 0, 1, 0), box[1] * (1, 1, 0, 0)])
        if (window := view.window_around(top, pose)) is None:
            return
        normal = pose[2, :3] / np.linalg.norm(pose[2, :3])
        reflected = view.cropped(window).mirrored(pose[3, :3] + pose[2, :3] * top[0, 2], normal)
        first, stop = layer.starts()[index : index + 2]
        if box[1, 2] > 0:
            stop = first + (stop - first) // 6  # a box's triangles start with its top
        on_mirror = (layer.seen[window] >= first) & (layer.seen[window] < stop)
        if reflected is not None and on_mirror.any():
            others = opaque.only(np.flatnonzero(opaque.ids != mirror))
            others.materials[:, COLOUR, :3] *= self._scene.reflectance
            inverse_depth = np.where(on_mirror, np.float32(1 / self._far), np.float32(np.inf))
            self._paint(self._rasterise(others, reflected, inverse_depth), lights, image[window], covers=False)

    def _blend(
        self, items: DrawItems, view: View, lights: np.ndarray, inverse_depth: np.ndarray, image: np.ndarray
    ) -> None:
        """Blend in the nearest surface of each transparent item, from the farthest item to the nearest."""
        items.materials[:, COLOUR, 3] = 1 - (1 - items.materials[:, COLOUR, 3]) ** 2  # MuJoCo blends them twice
        distances = np.square(items.poses[:, 3] - view.eye).sum(axis=1).tolist()
        for index in sorted(range(len(distances)), key=distances.__getitem__, reverse=True):
            if window := view.window_around(self._scene.shapes.boxes[items.shapes[index]], items.poses[index]):
                layer = self._rasterise(items.only([index]), view.cropped(window), inverse_depth[window].copy())
                self._paint(layer, lights, image[window])


def _whole_blocks(pixels: int) -> int:
    return (pixels + 3) & -4
