"""A pinhole camera's view of the world, a window of it, or its reflection."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from vla_rl_sims.rendering.textured.snapshot import Snapshot

_CORNERS = np.array([(*signs, 0) for signs in itertools.product((-1, 1), repeat=3)], np.float32)

Window = tuple[slice, slice]


class View(NamedTuple):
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

    def window_round(self, box: np.ndarray, pose: np.ndarray) -> Window | None:
        """The rows and columns in which a box (centre and half-size) may show, if any."""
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

    def through(self, window: Window) -> "View":
        rows, columns = window
        matrix = self.matrix - self.matrix[:, 2:3] * (columns.start, rows.start, 0, 0)
        rays = np.dot([[1, 0, 0], [0, 1, 0], [columns.start, rows.start, 1]], self.rays)
        return self._replace(
            matrix=matrix, rays=rays, height=rows.stop - rows.start, width=columns.stop - columns.start
        )

    def mirrored(self, point: np.ndarray, normal: np.ndarray) -> "View | None":
        """What a plane reflects; None from behind it."""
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


def _whole_blocks(pixels: int) -> int:
    return (pixels + 3) & -4
