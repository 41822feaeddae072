"""Cameras that capture a moment cheaply and draw it only if someone looks."""

import functools
import importlib
from typing import Any

import mujoco
import numpy as np

_MAX_GEOMS = 1000  # as in robosuite


@functools.cache
def _gl_context(backend: str) -> Any:
    """One for the whole process. With one per scene, freeing a scene deletes another's textures."""
    base = importlib.import_module(f"mujoco.{backend}").GLContext
    # The destructor would run at exit, after EGL has shut down, and print a traceback.
    lasting = type("LastingContext", (base,), {"__del__": lambda _: None})
    return lasting(1, 1)  # MuJoCo draws into buffers of its own


class Cameras:
    """The cameras of one model, by role, with robosuite's drawing options."""

    def __init__(self, model: Any, data: Any, names: dict[str, str], size: int, backend: str) -> None:
        self._model, self._data, self._size = model, data, size
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # collision shapes
        self._views = {role: _fixed_view(model.camera(name).id) for role, name in names.items()}
        self._captured = {role: mujoco.MjvScene(model, _MAX_GEOMS) for role in names}
        buffer = model.vis.global_
        buffer.offwidth, buffer.offheight = max(buffer.offwidth, size), max(buffer.offheight, size)
        self._gl = _gl_context(backend)
        self._gl.make_current()
        self._uploaded = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)

    def capture(self) -> None:
        """Copy every pose, colour and light that drawing needs. No OpenGL is involved."""
        everything = mujoco.mjtCatBit.mjCAT_ALL
        for role, scene in self._captured.items():
            mujoco.mjv_updateScene(self._model, self._data, self._options, None, self._views[role], everything, scene)

    def draw(self) -> dict[str, np.ndarray]:
        """The last capture as upright uint8 RGB `[size, size, 3]`, however the physics has moved since."""
        self._gl.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._uploaded)
        viewport = mujoco.MjrRect(0, 0, self._size, self._size)
        frames = {}
        for role, scene in self._captured.items():
            pixels = np.empty((self._size, self._size, 3), np.uint8)
            mujoco.mjr_render(viewport, scene, self._uploaded)
            mujoco.mjr_readPixels(pixels, None, viewport, self._uploaded)
            frames[role] = pixels[::-1]  # OpenGL's first row is the lowest
        return frames

    def close(self) -> None:
        self._gl.make_current()
        self._uploaded.free()


def _fixed_view(camera_id: int) -> Any:
    view = mujoco.MjvCamera()
    view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera_id
    return view
