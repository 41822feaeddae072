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
    eye: np.ndarray  # [4]
    height: int
    width: int
    focal: float  # pixels
    corner_cosine: float  # of the widest angle between a ray and the camera's axis
    near: float
    ceiling: tuple[float, float, float]  # the greatest 1 / depth that is drawn: d/dx, d/dy, at the top left
    winding: float = 1.0  # -1 in a mirror

    @classmethod
    def of(cls, snapshot: Snapshot, camera: int, height: int, width: int, near: float) -> "View":
        focal = height / 2 / math.tan(math.radians(snapshot.camera_fovy[camera]) / 2)
        lens = np.array([[focal, 0, 0], [0, -focal, 0], [-width / 2, -height / 2, -1]])
        matrix, eye = np.zeros((4, 4)), np.append(snapshot.camera_positions[camera], 1)
        matrix[:3, :3] = snapshot.camera_rotations[camera].reshape(3, 3) @ lens
        matrix[3] = -eye[:3] @ matrix[:3]
        cosine = focal / math.hypot(focal, height / 2, width / 2)
        return cls(matrix, eye, height, width, focal, cosine, near, (0.0, 0.0, 1 / near))

    def rays(self) -> np.ndarray:
        """`[3, 3]`: (column, row, 1) times this is the direction of that point's ray."""
        return np.linalg.inv(self.matrix[:3, :3])

    def window_round(self, box: np.ndarray, pose: np.ndarray) -> Window | None:
        """The rows and columns in which a box (centre and half-size) may show, if any."""
        corners = (box[0] + _CORNERS * box[1] + (0, 0, 0, 1)) @ pose @ self.matrix
        in_front = corners[:, 2] >= self.near
        if not in_front.any() or not np.isfinite(corners).all():
            return None
        if not in_front.all():
            return slice(0, self.height), slice(0, self.width)
        flat = (corners[:, :2] / corners[:, 2:3]).clip(0, (self.width, self.height))
        (left, top), (right, bottom) = flat.min(axis=0).astype(int), np.ceil(flat.max(axis=0)).astype(int)
        return (slice(top, bottom), slice(left, right)) if left < right and top < bottom else None

    def through(self, window: Window) -> "View":
        rows, columns = window
        matrix = self.matrix - self.matrix[:, 2:3] * (columns.start, rows.start, 0, 0)
        return self._replace(matrix=matrix, height=int(rows.stop - rows.start), width=int(columns.stop - columns.start))

    def mirrored(self, point: np.ndarray, normal: np.ndarray) -> "View | None":
        """What a plane reflects; None from behind it."""
        clearance = float((self.eye[:3] - point) @ normal)
        if not clearance > 0:
            return None
        reflection = np.eye(4)
        reflection[:, :3] -= 2 * np.outer(np.append(normal, -point @ normal), normal)
        ceiling = tuple(self.rays() @ normal / -clearance)  # the plane's own 1 / depth
        return self._replace(matrix=reflection @ self.matrix, eye=self.eye @ reflection, ceiling=ceiling, winding=-1.0)
