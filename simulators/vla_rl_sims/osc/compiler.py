"""Compiles a scene, with as much of its looks as is needed. Every element keeps its name and number."""

import contextlib
import ctypes
from typing import Any
from xml.etree import ElementTree

import mujoco

_TETRAHEDRON = "0 0 0  0.001 0 0  0 0.001 0  0 0 0.001"


def compile_model(xml: str, textures: bool = True, visual_meshes: bool = True) -> Any:
    """An `MjModel`. Without textures and visual meshes it has the same physics, in a hundredth of the memory."""
    root = ElementTree.fromstring(xml)
    if not textures:
        _blank_textures(root)
    if not visual_meshes:
        _shrink_visual_meshes(root)
    model = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode")).compile()
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # the wrist's force sensor, which nothing reads
    return model


def release_memory() -> None:
    """Return to the system what compiling a scene's looks, or dropping them, left behind."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _blank_textures(root: ElementTree.Element) -> None:
    for texture in root.iter("texture"):
        kept = {key: value for key, value in texture.items() if key in ("name", "type")}
        texture.attrib = {**kept, "builtin": "flat", "width": "1", "height": "1"}


def _shrink_visual_meshes(root: ElementTree.Element) -> None:
    """robosuite's geoms of group 0 alone have mass."""
    physical = {
        geom.get("mesh")
        for geom in root.iter("geom")
        if geom.get("group", "0") == "0" or (geom.get("contype"), geom.get("conaffinity")) != ("0", "0")
    }
    # MuJoCo processes a file once, so a visual mesh decides whether a solid one of the same file gets a convex hull.
    files = {mesh.get("file") for mesh in root.iter("mesh") if mesh.get("name") in physical}
    for mesh in root.iter("mesh"):
        if (name := mesh.get("name")) is not None and mesh.get("file") not in files:
            mesh.attrib = {"name": name, "vertex": _TETRAHEDRON}
