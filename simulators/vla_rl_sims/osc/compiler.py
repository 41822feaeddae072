"""Compiles a scene, and gives back the memory that compiling took."""

import contextlib
import ctypes
import gc
from typing import Any
from xml.etree import ElementTree

import mujoco

_TETRAHEDRON = "0 0 0  0.001 0 0  0 0.001 0  0 0 0.001"


def compile_model(xml: str, drawn: bool) -> Any:
    """An `MjModel`. One that is never `drawn` has the same physics, without textures and visual meshes."""
    model = mujoco.MjSpec.from_string(xml if drawn else _without_looks(xml)).compile()
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # the wrist's force sensor, which nothing reads
    return model


def release_memory() -> None:
    """Return to the system what compiling, or a dropped task, left behind."""
    gc.collect()  # robosuite's objects form cycles
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _without_looks(xml: str) -> str:
    """Every element keeps its name and number. robosuite's geoms of group 0 alone have mass."""
    root = ElementTree.fromstring(xml)
    physical = {
        geom.get("mesh")
        for geom in root.iter("geom")
        if geom.get("group", "0") == "0" or (geom.get("contype"), geom.get("conaffinity")) != ("0", "0")
    }
    for texture in root.iter("texture"):
        kept = {key: value for key, value in texture.items() if key in ("name", "type")}
        texture.attrib = {**kept, "builtin": "flat", "width": "1", "height": "1"}
    for mesh in root.iter("mesh"):
        if (name := mesh.get("name")) is not None and name not in physical:
            mesh.attrib = {"name": name, "vertex": _TETRAHEDRON}
    return ElementTree.tostring(root, encoding="unicode")
