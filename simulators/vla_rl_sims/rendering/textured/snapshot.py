"""One moment of a scene, as far as drawing goes."""

from dataclasses import dataclass

import mujoco
import numpy as np


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Copies of MuJoCo's arrays. The first four list all geoms, then all sites."""

    positions: np.ndarray
    rotations: np.ndarray
    sizes: np.ndarray
    colours: np.ndarray
    material_colours: np.ndarray
    camera_positions: np.ndarray
    camera_rotations: np.ndarray
    camera_fovy: np.ndarray
    light_positions: np.ndarray
    light_directions: np.ndarray

    @classmethod
    def of(cls, model: mujoco.MjModel, data: mujoco.MjData) -> "Snapshot":
        return cls(
            np.concatenate((data.geom_xpos, data.site_xpos)),
            np.concatenate((data.geom_xmat, data.site_xmat)),
            np.concatenate((model.geom_size, model.site_size)),
            np.concatenate((model.geom_rgba, model.site_rgba)),
            model.mat_rgba.copy(),
            data.cam_xpos.copy(),
            data.cam_xmat.copy(),
            model.cam_fovy.copy(),
            data.light_xpos.copy(),
            data.light_xdir.copy(),
        )
