"""What a MuJoCo model has to draw: its geoms and sites as items, each with a shape and a material."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple
from xml.etree import ElementTree

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured import tessellation
from vla_rl_sims.rendering.textured.meshes import Mesh, levels_of, pack
from vla_rl_sims.rendering.textured.shading import COLOUR, CUBE, EXPLICIT, FINISH, PROJECTED, TEXTURE, TEXTURE_SCALE
from vla_rl_sims.rendering.textured.textures import FURNITURE_SIDE, SIDE, Textures, mipmaps, pack_textures

_PLANE, _HFIELD, _SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX, _MESH, _SDF = (
    int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}"))
    for name in ("PLANE", "HFIELD", "SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX", "MESH", "SDF")
)
# Which of its sizes stretch a unit shape along x, y and z. The other shapes are in metres.
_STRETCH = {_SPHERE: (0, 0, 0), _CAPSULE: (0, 0, 0), _ELLIPSOID: (0, 1, 2), _CYLINDER: (0, 0, 1), _BOX: (0, 1, 2)}
_FURNITURE = 0.3  # metres of half-size
_SITE_GROUPS = (0, 1, 2)  # MuJoCo's default
_UNSET_RGBA = np.array([0.5, 0.5, 0.5, 1.0], np.float32)  # any other colour overrides the material's
OPAQUE = 0.995  # MuJoCo's threshold of alpha
_PLAIN_FINISH = 0.0, 0.5, 64.0


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Copies of the arrays that a frame depends on. The first four list all geoms, then all sites."""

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


class DrawItems(NamedTuple):
    ids: np.ndarray  # [N]: a geom's id, or a site's plus the number of geoms
    shapes: np.ndarray  # [N]
    poses: np.ndarray  # float32 [N, 4, 4]: where the shape's three axes and its origin are in the world
    materials: np.ndarray  # float32 [N, 4, 4]

    def only(self, which: np.ndarray | list[int]) -> "DrawItems":
        return DrawItems(self.ids[which], self.shapes[which], self.poses.take(which, 0), self.materials.take(which, 0))


class Assets:
    """A model's meshes and textures, as the renderer draws them. A subclass may keep them for other models."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model = model

    def mesh(self, number: int, textured: bool) -> list[tuple[float, Mesh]]:
        return list(levels_of(tessellation.asset(self._model, number, textured)))

    def texture(self, number: int, side: int) -> Textures:
        return mipmaps(self._model, number, side)


def _levels(model: mujoco.MjModel, kind: int, *details: float) -> list[tuple[float, Mesh]]:
    # Flat shapes keep their vertices, which are there to be lit.
    if kind == _PLANE:
        return [(0.0, tessellation.plane(np.array(details), model.vis.map.zfar * model.stat.extent))]
    if kind == _BOX:
        return [(0.0, tessellation.box(model))]
    builders: dict[int, Callable[..., Mesh]] = {
        _HFIELD: tessellation.terrain,
        _CAPSULE: tessellation.capsule,
        _CYLINDER: tessellation.cylinder,
    }
    return list(levels_of(builders[kind](model, *details)))


class SharedAssets(Assets):
    """Meshes and textures that are prepared once in a process, however many scenes use them.

    `model` was compiled from `xml` without textures. The XML must name files by absolute paths, as robosuite's does.
    """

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
            model = mujoco.MjSpec.from_string(f"<mujoco><asset>{element}</asset></mujoco>").compile()
            self._mipmaps[key] = mipmaps(model, 0, side)
        return self._mipmaps[key]


class DrawableScene:
    """The shapes, textures and materials of the geoms in `groups` and of the sites, prepared once."""

    def __init__(self, model: mujoco.MjModel, groups: Collection[int], source: Assets) -> None:
        shown = np.isin(model.geom_group.clip(0, 5), list(groups)), np.isin(model.site_group.clip(0, 5), _SITE_GROUPS)
        self._ids = np.flatnonzero(np.concatenate(shown))
        kinds = np.concatenate([model.geom_type, model.site_type])[self._ids].tolist()
        sizes = np.concatenate([model.geom_size, model.site_size])[self._ids]
        assets = np.concatenate([model.geom_dataid, getattr(model, "site_dataid", np.full(model.nsite, -1))])[self._ids]
        self._material_ids = np.concatenate([model.geom_matid, model.site_matid])[self._ids]
        self._stretched = np.array([kind in _STRETCH for kind in kinds], bool)[:, None]
        axes = np.array([_STRETCH.get(kind, (0, 0, 0)) for kind in kinds], np.int64).reshape(-1, 3)
        self._size_indices = 3 * self._ids[:, None] + axes

        colours = self._colours(np.concatenate([model.geom_rgba, model.site_rgba]), model.mat_rgba)
        skies = np.flatnonzero(model.tex_type == int(mujoco.mjtTexture.mjTEXTURE_SKYBOX))[:1].tolist()
        self.sky = 0 if skies else -1
        sides = dict.fromkeys(skies, SIDE)
        shapes: dict[tuple, int] = {}
        self._shapes, self._materials = np.zeros(len(kinds), np.int64), np.zeros((len(kinds), 4, 4), np.float32)
        self.mirror, self.reflectance = -1, 0.0  # MuJoCo lets only the first opaque plane or box reflect
        for i, (kind, size, asset, material) in enumerate(zip(kinds, sizes, assets, self._material_ids, strict=True)):
            self._materials[i, FINISH, :3], self._materials[i, TEXTURE, 0] = _PLAIN_FINISH, -1
            mapping = None
            if material >= 0:
                finish = model.mat_emission[material], model.mat_specular[material], 128 * model.mat_shininess[material]
                self._materials[i, FINISH, :3] = finish
                if kind in (_PLANE, _BOX) and not self.reflectance and colours[i, 3] >= OPAQUE:
                    self.reflectance = float(model.mat_reflectance[material])
                    self.mirror = int(self._ids[i]) if self.reflectance else -1
                if (texture := int(model.mat_texid[material, int(mujoco.mjtTextureRole.mjTEXROLE_RGB)])) >= 0:
                    mapping, scale = _mapping(model, kind, size, asset, material, texture)
                    side = FURNITURE_SIDE if mapping == EXPLICIT and size.max() > _FURNITURE else SIDE
                    sides[texture] = max(side, sides.get(texture, 0))
                    self._materials[i, TEXTURE, :2] = list(sides).index(texture), mapping
                    self._materials[i, TEXTURE_SCALE, :3] = scale
            self._shapes[i] = shapes.setdefault(_shape_key(kind, size, asset, mapping == EXPLICIT), len(shapes))
        self.shapes = pack([source.mesh(*key[1:]) if key[0] == _MESH else _levels(model, *key) for key in shapes])
        self.textures = pack_textures([source.texture(texture, side) for texture, side in sides.items()])

    def items(self, snapshot: Snapshot) -> DrawItems:
        """Return the items that are not wholly transparent, posed as in `snapshot`."""
        colours = self._colours(snapshot.colours, snapshot.material_colours)
        materials = self._materials.copy()
        materials[:, COLOUR] = colours
        stretch = np.where(self._stretched, snapshot.sizes.take(self._size_indices), 1.0)
        poses = np.zeros((len(self._ids), 4, 4), np.float32)
        rotations = snapshot.rotations.take(self._ids, axis=0).reshape(-1, 3, 3)
        poses[:, :3, :3] = rotations.transpose(0, 2, 1) * stretch[:, :, None]
        poses[:, 3, :3], poses[:, 3, 3] = snapshot.positions.take(self._ids, axis=0), 1
        return DrawItems(self._ids, self._shapes, poses, materials).only(np.flatnonzero(colours[:, 3] > 0))

    def _colours(self, own: np.ndarray, of_materials: np.ndarray) -> np.ndarray:
        colours = own.take(self._ids, axis=0)
        inherits = (self._material_ids >= 0) & (colours == _UNSET_RGBA).all(axis=1)
        colours[inherits] = of_materials[self._material_ids[inherits]]
        return colours


def _shape_key(kind: int, size: np.ndarray, asset: int, has_uvs: bool) -> tuple:
    """Return a key that is equal for items that can share their triangles."""
    if kind in (_MESH, _SDF):
        return _MESH, int(asset), has_uvs
    if kind in (_SPHERE, _ELLIPSOID, _CAPSULE):
        return _CAPSULE, size[1] / size[0] if kind == _CAPSULE else 0.0
    if kind == _PLANE:
        return kind, *size
    return (kind, int(asset)) if kind == _HFIELD else (kind,)


def _mapping(
    model: mujoco.MjModel, kind: int, size: np.ndarray, asset: int, material: int, texture: int
) -> tuple[int, np.ndarray]:
    """Return how a shape's own coordinates become texture coordinates: the kind of mapping, and its scale `[3]`."""
    if kind in (_MESH, _SDF) and model.mesh_texcoordadr[asset] >= 0:
        return EXPLICIT, np.zeros(3)
    size = size[list(_STRETCH.get(kind, (0, 1, 2)))]
    uniform = model.mat_texuniform[material]
    if int(model.tex_type[texture]) != int(mujoco.mjtTexture.mjTEXTURE_2D):
        return CUBE, size if uniform else np.ones(3)
    size = np.where(size > 0, size, 1.0)
    repeats = np.append(model.mat_texrepeat[material], 0) * (size if uniform else 1) / (1 if kind in _STRETCH else size)
    return PROJECTED, repeats * (0.5, -0.5, 0)


def _source(element: ElementTree.Element) -> Hashable:
    return frozenset((key, value) for key, value in element.items() if key != "name")
