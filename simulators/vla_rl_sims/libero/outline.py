"""The room that an object takes up."""

import itertools
from typing import Any

import numpy as np

_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))


class Outline:
    """The corners of the boxes around the collision shapes of one top-level body and its children."""

    def __init__(self, model: Any, body: int) -> None:
        solid = (model.geom_contype | model.geom_conaffinity) != 0
        self._geoms = np.flatnonzero(solid & (model.body_rootid[model.geom_bodyid] == body))
        boxes = model.geom_aabb[self._geoms, None]
        self._corners = boxes[..., :3] + _CORNERS * boxes[..., 3:]

    def points(self, data: Any) -> np.ndarray:
        """`[N, 3]` in the world's frame."""
        rotations = data.geom_xmat[self._geoms].reshape(-1, 3, 3)
        return (self._corners @ rotations.transpose(0, 2, 1) + data.geom_xpos[self._geoms, None]).reshape(-1, 3)
