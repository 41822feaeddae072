"""A scene's meshes and textures, which take nearly all the time and memory of loading a task.

A task's own model has none. Tasks with the same XML share the cameras that hold them, as LIBERO's 130 do in 32 scenes.
"""

from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.cameras import FastCameras, OpenGLCameras, Optics
from vla_rl_sims.osc.compiler import compile_model, release_memory

_OF_MESH_GEOMS = ("geom_pos", "geom_quat", "geom_sameframe", "geom_size", "geom_rbound", "geom_aabb")


class Looks:
    """Once closed, it loads itself again if it is drawn."""

    def __init__(self, xml: str, optics: Optics) -> None:
        self._xml, self._optics = xml, optics
        self._cameras: FastCameras | OpenGLCameras | None = None
        self._placements: dict[str, np.ndarray] = {}

    def dress(self, model: Any) -> None:
        """Give a model without visual meshes what the compiler derives from them. Its physics reads none of it."""
        if not self._optics.names:
            return
        self._load()
        meshes = model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)
        for field, values in self._placements.items():
            getattr(model, field)[meshes] = values[meshes]
        model.mesh_texcoordadr[:] = self._texcoords  # drawing asks only whether a mesh has any
        model.stat.extent, model.stat.meansize, model.stat.center = self._bounds

    def draw(self, model: Any, data: Any) -> dict[str, np.ndarray]:
        """Frames by role, of a model that has been dressed."""
        return self._load().draw(model, data) if self._optics.names else {}

    def close(self) -> None:
        if self._cameras is not None:
            self._cameras.close()
            self._cameras = None
            release_memory()

    def _load(self) -> FastCameras | OpenGLCameras:
        if self._cameras is None:
            self._cameras = self._make_cameras()
            release_memory()
        return self._cameras

    def _make_cameras(self) -> FastCameras | OpenGLCameras:
        names, size, backend = dict(self._optics.names), self._optics.size, self._optics.backend
        model = compile_model(self._xml, textures=backend is not None)
        self._placements = {field: getattr(model, field).copy() for field in _OF_MESH_GEOMS}
        self._texcoords = model.mesh_texcoordadr.copy()
        self._bounds = model.stat.extent, model.stat.meansize, model.stat.center.copy()
        if backend is None:
            return FastCameras(model, names, size, self._xml)
        return OpenGLCameras(model, names, size, backend)
