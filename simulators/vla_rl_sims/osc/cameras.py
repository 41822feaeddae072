"""The cameras of one scene, drawn by OpenGL with robosuite's options or by the fast renderer."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.opengl import backend_variables
from vla_rl_sims.osc.quiet_import import quietly

_MAX_GEOMS = 1000  # as in robosuite
_GROUPS = (1, 2)  # MuJoCo's default, without the collision shapes


@dataclass(frozen=True)
class Optics:
    """How a slot wants its frames."""

    names: tuple[tuple[str, str], ...]  # (role, camera); empty for no frames
    size: int
    backend: str | None  # of OpenGL; None: the fast renderer


class FastCameras:
    """`model` is compiled from `xml`, and needs no textures."""

    def __init__(self, model: Any, names: Mapping[str, str], size: int, xml: str) -> None:
        from vla_rl_sims.osc.shared_assets import SharedAssets
        from vla_rl_sims.rendering.textured import TexturedRenderer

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
        """Upright uint8 RGB `[size, size, 3]` by role. `model` need not hold the meshes and textures."""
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


@functools.cache
def _gl_context(backend: str) -> Any:
    """One for the whole process. With one per scene, freeing a scene deletes another's textures."""
    with quietly(backend_variables(backend)):
        base = importlib.import_module(f"mujoco.{backend}").GLContext
    # The destructor would run at exit, after EGL has shut down, and print a traceback.
    lasting = type("LastingContext", (base,), {"__del__": lambda _: None})
    return lasting(1, 1)  # MuJoCo draws into buffers of its own


def _fixed_view(camera_id: int) -> Any:
    view = mujoco.MjvCamera()
    view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera_id
    return view
