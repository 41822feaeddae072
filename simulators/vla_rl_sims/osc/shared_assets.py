"""Meshes and textures for the fast renderer, prepared once in a process however many scenes have them."""

from collections.abc import Hashable
from typing import Any, ClassVar
from xml.etree import ElementTree

from vla_rl_sims.osc.compiler import compile_model
from vla_rl_sims.rendering.textured.meshes import Mesh
from vla_rl_sims.rendering.textured.scenery import Assets
from vla_rl_sims.rendering.textured.textures import Textures, mipmaps


class SharedAssets(Assets):
    """Of a model that was compiled from `xml` without textures. robosuite names all files by their whole paths."""

    _levels: ClassVar[dict[Hashable, list[tuple[float, Mesh]]]] = {}
    _mipmaps: ClassVar[dict[Hashable, Textures]] = {}

    def __init__(self, model: Any, xml: str) -> None:
        super().__init__(model)
        root = ElementTree.fromstring(xml)
        self._meshes, self._textures = list(root.iter("mesh")), list(root.iter("texture"))

    def mesh(self, number: int, textured: bool) -> list[tuple[float, Mesh]]:
        key = _source(self._meshes[number]), textured
        if key not in self._levels:
            self._levels[key] = super().mesh(number, textured)
        return self._levels[key]

    def texture(self, number: int, side: int) -> Textures:
        key = _source(self._textures[number]), side
        if key not in self._mipmaps:
            element = ElementTree.tostring(self._textures[number], encoding="unicode")
            self._mipmaps[key] = mipmaps(compile_model(f"<mujoco><asset>{element}</asset></mujoco>"), 0, side)
        return self._mipmaps[key]


def _source(element: ElementTree.Element) -> Hashable:
    return frozenset((key, value) for key, value in element.items() if key != "name")
