"""Draws a scene's cameras, by OpenGL with robosuite's options or by the fast renderer."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.opengl import backend_variables, quiet_import
from vla_rl_sims.osc.simulation import compile_model, release_memory

_MAX_GEOMS = 1000  # as in robosuite
_GROUPS = (1, 2)  # MuJoCo's default, without the collision shapes

_OF_MESH_GEOMS = ("geom_pos", "geom_quat", "geom_sameframe", "geom_size", "geom_rbound", "geom_aabb")


@dataclass(frozen=True)
class CameraSettings:
    """Which cameras a slot draws, at which size and with which renderer."""

    names: tuple[tuple[str, str], ...]  # (role, camera); empty for no frames
    size: int
    backend: str | None  # of OpenGL; None: the fast renderer


class FastCameras:
    """Cameras of the fast renderer. `model` is compiled from `xml`, and needs no textures."""

    def __init__(self, model: Any, names: Mapping[str, str], size: int, xml: str) -> None:
        from vla_rl_sims.rendering.textured import SharedAssets, TexturedRenderer

        self._renderer, self._size = TexturedRenderer(model, _GROUPS, SharedAssets(model, xml)), size
        self._ids = {role: model.camera(name).id for role, name in names.items()}

    def draw(self, model: Any, data: Any) -> dict[str, np.ndarray]:
        self._renderer.follow(model)
        snapshot = self._renderer.capture(data)
        return {role: self._renderer.draw(snapshot, id_, self._size, self._size) for role, id_ in self._ids.items()}

    def close(self) -> None:
        del self._renderer


class OpenGLCameras:
    def __init__(self, model: Any, names: Mapping[str, str], size: int, backend: str) -> None:
        self._size = size
        self._options = mujoco.MjvOption()
        self._options.geomgroup = np.isin(np.arange(len(self._options.geomgroup)), _GROUPS)
        self._views = {role: _fixed_view(model.camera(name).id) for role, name in names.items()}
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
        buffer = model.vis.global_
        buffer.offwidth, buffer.offheight = max(buffer.offwidth, size), max(buffer.offheight, size)
        self._gl = _gl_context(backend)
        self._gl.make_current()
        self._uploaded = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)

    def draw(self, model: Any, data: Any) -> dict[str, np.ndarray]:
        """Return upright uint8 RGB `[size, size, 3]` by role. `model` need not hold the meshes and textures."""
        self._gl.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._uploaded)
        viewport = mujoco.MjrRect(0, 0, self._size, self._size)
        frames = {}
        for role, view in self._views.items():
            pixels = np.empty((self._size, self._size, 3), np.uint8)
            mujoco.mjv_updateScene(model, data, self._options, None, view, mujoco.mjtCatBit.mjCAT_ALL, self._scene)
            mujoco.mjr_render(viewport, self._scene, self._uploaded)
            mujoco.mjr_readPixels(pixels, None, viewport, self._uploaded)
            frames[role] = pixels[::-1]  # OpenGL's first row is the lowest
        return frames

    def close(self) -> None:
        self._gl.make_current()
        self._uploaded.free()


class SceneVisuals:
    """A scene's meshes and textures, which take nearly all the time and memory of loading a task.

    A task's own model has none, and tasks with the same XML share them: LIBERO's 130 tasks have 32 scenes. They are
    loaded on first use, and again if they are drawn after `close`.
    """

    def __init__(self, xml: str, settings: CameraSettings) -> None:
        self._xml, self._settings = xml, settings
        self._cameras: FastCameras | OpenGLCameras | None = None
        self._placements: dict[str, np.ndarray] = {}

    def add_mesh_data(self, model: Any) -> None:
        """Give a model without visual meshes the values that the compiler derives from them. Physics reads none."""
        if not self._settings.names:
            return
        self._load()
        meshes = model.geom_type == int(mujoco.mjtGeom.mjGEOM_MESH)
        for field, values in self._placements.items():
            getattr(model, field)[meshes] = values[meshes]
        model.mesh_texcoordadr[:] = self._texcoords  # drawing asks only whether a mesh has any
        model.stat.extent, model.stat.meansize, model.stat.center = self._bounds

    def draw(self, model: Any, data: Any) -> dict[str, np.ndarray]:
        """Return frames by role, of a model that `add_mesh_data` has completed."""
        return self._load().draw(model, data) if self._settings.names else {}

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
        names, size, backend = dict(self._settings.names), self._settings.size, self._settings.backend
        model = compile_model(self._xml, textures=backend is not None)
        self._placements = {field: getattr(model, field).copy() for field in _OF_MESH_GEOMS}
        self._texcoords = model.mesh_texcoordadr.copy()
        self._bounds = model.stat.extent, model.stat.meansize, model.stat.center.copy()
        if backend is None:
            return FastCameras(model, names, size, self._xml)
        return OpenGLCameras(model, names, size, backend)


@functools.cache
def _gl_context(backend: str) -> Any:
    """Return the process's only context. With one for each scene, freeing a scene would delete another's textures."""
    with quiet_import(backend_variables(backend)):
        base = importlib.import_module(f"mujoco.{backend}").GLContext
    # The destructor would run at exit, after EGL has shut down, and print a traceback.
    lasting = type("LastingContext", (base,), {"__del__": lambda _: None})
    return lasting(1, 1)  # MuJoCo draws into buffers of its own


def _fixed_view(camera_id: int) -> Any:
    view = mujoco.MjvCamera()
    view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera_id
    return view
