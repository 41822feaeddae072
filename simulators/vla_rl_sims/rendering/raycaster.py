"""A ray caster that draws any MuJoCo model in matte colours, compiled with Numba.

One pass finds each pixel's nearest surface, and a second lights it. Geoms are visited one at a time, and only over
their rectangle on the screen, so a moving scene needs no tree. The camera looks along -z with y up. A pixel's ray is
(u, v, -1), so `t` along it is depth.
"""

import math
from collections.abc import Collection
from math import ceil, floor, sqrt
from typing import NamedTuple

import mujoco
import numpy as np
from numba import njit

from vla_rl_sims.numba_cache import cached_jit

_ENDLESS = 1e4  # metres

_UNSET_RGBA = np.array([0.5, 0.5, 0.5, 1.0])  # a geom with any other colour overrides its material

_compiled = cached_jit(fastmath=True, error_model="numpy")

Vector = tuple[float, float, float]
Hit = tuple[float, float, float, float]

MISS = 1e30
_TINY = 1e-12
PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
SPHERE = int(mujoco.mjtGeom.mjGEOM_SPHERE)
CAPSULE = int(mujoco.mjtGeom.mjGEOM_CAPSULE)
ELLIPSOID = int(mujoco.mjtGeom.mjGEOM_ELLIPSOID)
CYLINDER = int(mujoco.mjtGeom.mjGEOM_CYLINDER)
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)

inlined = njit(inline="always", fastmath=True, error_model="numpy")


class Lighting(NamedTuple):
    colours: np.ndarray  # RGBA [ngeom, 4]
    background: np.ndarray
    ambient: np.ndarray
    headlight: np.ndarray
    diffuse: np.ndarray  # [nlight, 3]
    directional: np.ndarray  # [nlight]


class Renderer:
    """Draws the primitives, meshes and height fields in `groups` through perspective cameras.

    Surfaces are opaque and matte, with no shadows; a texture counts as its mean colour. Poses are read
    from `data`, so run `mj_kinematics`, `mj_comPos` and `mj_camlight` (or `mj_forward`) first.
    """

    def __init__(self, model: mujoco.MjModel, groups: Collection[int] = (0, 1, 2)) -> None:
        self._model = model
        colours = colours_of(model)
        self.visible = np.flatnonzero(np.isin(model.geom_group, list(groups)) & (colours[:, 3] > 0))
        triangles, spans = triangles_of(model, self.visible)
        bounds = model.geom_aabb.copy()
        for plane in np.flatnonzero(model.geom_type == PLANE):
            bounds[plane] = 0, 0, 0, *(half or _ENDLESS for half in model.geom_size[plane, :2]), 0
        self._geometry = self.visible, model.geom_type, model.geom_size, bounds, spans, triangles
        self.near = float(model.vis.map.znear * model.stat.extent)

        headlight, active = model.vis.headlight, model.light_active[:, None].astype(np.float64)
        lit = headlight.active != 0  # a flag in MuJoCo 3, and not always 1 in MuJoCo 4
        if hasattr(model, "light_type"):  # from MuJoCo 3.3.3
            directional = model.light_type == int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        else:
            directional = model.light_directional.astype(bool)
        self.lighting = Lighting(
            colours,
            background_of(model),
            (active * model.light_ambient).sum(axis=0) + lit * headlight.ambient,
            lit * headlight.diffuse.astype(np.float64),
            active * model.light_diffuse,
            directional,
        )

    def render(self, data: mujoco.MjData, camera: int, height: int, width: int) -> np.ndarray:
        """Return the picture of `camera`, as upright uint8 RGB `[height, width, 3]`."""
        surfaces, geoms = self.surfaces(data, camera, height, width)
        pose = data.cam_xpos[camera], data.cam_xmat[camera]
        lights = data.light_xpos, data.light_xdir
        return shade(surfaces, geoms, *self.lighting, *lights, *pose, self.focal(camera, height))

    def surfaces(self, data: mujoco.MjData, camera: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's (depth, normal) `[height, width, 4]`, and its geom's id `[height, width]` or -1."""
        poses = data.geom_xpos, data.geom_xmat, data.cam_xpos[camera], data.cam_xmat[camera]
        return find_surfaces(*self._geometry, *poses, self.near, self.focal(camera, height), height, width)

    def focal(self, camera: int, height: int) -> float:
        """Return the focal length in pixels, for a picture of that `height`."""
        return height / 2 / math.tan(math.radians(self._model.cam_fovy[camera]) / 2)


def triangles_of(model: mujoco.MjModel, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the triangles `[N, 3, 3]` of the visible meshes and height fields, and each geom's (start, stop)."""
    spans = np.zeros((model.ngeom, 2), np.int64)
    parts = [np.empty((0, 3, 3), np.float32)]
    total = 0
    for geom in visible:
        kind, asset = int(model.geom_type[geom]), model.geom_dataid[geom]
        if kind in (int(mujoco.mjtGeom.mjGEOM_MESH), int(mujoco.mjtGeom.mjGEOM_SDF)):
            faces = model.mesh_face[model.mesh_faceadr[asset] :][: model.mesh_facenum[asset]]
            parts.append(model.mesh_vert[model.mesh_vertadr[asset] + faces])
        elif kind == int(mujoco.mjtGeom.mjGEOM_HFIELD):
            parts.append(_terrain(model, asset))
        else:
            continue
        spans[geom] = total, total + len(parts[-1])
        total += len(parts[-1])
    return np.concatenate(parts, dtype=np.float32), spans


def colours_of(model: mujoco.MjModel) -> np.ndarray:
    """Return each geom's RGBA `[ngeom, 4]`. A texture counts as its mean colour."""
    colours = model.geom_rgba.astype(np.float64)
    for geom in np.flatnonzero(model.geom_matid >= 0):
        material = model.geom_matid[geom]
        if np.array_equal(colours[geom], _UNSET_RGBA):
            colours[geom] = model.mat_rgba[material]
        if (texture := model.mat_texid[material, int(mujoco.mjtTextureRole.mjTEXROLE_RGB)]) >= 0:
            colours[geom, :3] *= _mean_colour(model, texture)
    return colours


def background_of(model: mujoco.MjModel) -> np.ndarray:
    skies = np.flatnonzero(model.tex_type == int(mujoco.mjtTexture.mjTEXTURE_SKYBOX))
    return _mean_colour(model, skies[0]) if len(skies) else np.zeros(3)


def _mean_colour(model: mujoco.MjModel, texture: int) -> np.ndarray:
    channels = int(model.tex_nchannel[texture])
    size = int(model.tex_width[texture]) * int(model.tex_height[texture]) * channels
    mean = model.tex_data[model.tex_adr[texture] :][:size].reshape(-1, channels).mean(axis=0) / 255
    return mean[:3] if channels >= 3 else np.full(3, mean[0])


def _terrain(model: mujoco.MjModel, field: int) -> np.ndarray:
    rows, columns = model.hfield_nrow[field], model.hfield_ncol[field]
    half_x, half_y, peak, _ = model.hfield_size[field]
    x, y = np.meshgrid(np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows))
    z = peak * model.hfield_data[model.hfield_adr[field] :][: rows * columns].reshape(rows, columns)
    grid = np.stack([x, y, z], axis=-1)
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    return np.concatenate([np.stack(corners, axis=2).reshape(-1, 3, 3) for corners in ((a, b, c), (a, c, d))])


@_compiled
def find_surfaces(
    visible: np.ndarray,
    kinds: np.ndarray,
    sizes: np.ndarray,
    bounds: np.ndarray,
    spans: np.ndarray,
    triangles: np.ndarray,
    positions: np.ndarray,
    rotations: np.ndarray,
    eye: np.ndarray,
    view: np.ndarray,
    near: float,
    focal: float,
    height: int,
    width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's (depth, normal in the camera's frame) `[H, W, 4]`, and its geom `[H, W]` or -1."""
    surfaces = np.full((height, width, 4), MISS)
    geoms = np.full((height, width), -1, np.int32)
    to_camera, corners = np.empty((3, 3)), np.empty((8, 3))
    view = view.reshape(3, 3)
    step = 1 / focal
    for geom in visible:
        for i in range(3):
            for j in range(3):
                to_camera[i, j] = (
                    view[0, i] * rotations[geom, j]
                    + view[1, i] * rotations[geom, 3 + j]
                    + view[2, i] * rotations[geom, 6 + j]
                )
        position = _rotate(view.T, _plus(_row(positions, geom), (eye[0], eye[1], eye[2]), -1.0))
        for k in range(8):
            corner = (
                bounds[geom, 0] + (1 - 2 * (k & 1)) * bounds[geom, 3],
                bounds[geom, 1] + (1 - (k & 2)) * bounds[geom, 4],
                bounds[geom, 2] + (1 - (k & 4) // 2) * bounds[geom, 5],
            )
            corners[k, 0], corners[k, 1], corners[k, 2] = _plus(_rotate(to_camera, corner), position, 1.0)
        top, bottom, left, right = _rectangle(corners, near, focal, height, width)
        if top >= bottom or left >= right:
            continue
        if spans[geom, 1] > spans[geom, 0]:
            mesh = triangles[spans[geom, 0] : spans[geom, 1]]
            _draw_triangles(geom, mesh, to_camera, position, near, focal, surfaces, geoms)
            continue
        kind, size = kinds[geom], _row(sizes, geom)
        origin = _rotate(to_camera.T, (-position[0], -position[1], -position[2]))
        across = _row(to_camera, 0)
        for y in range(top, bottom):
            middle = _rotate(to_camera.T, (0.0, (height / 2 - y - 0.5) * step, -1.0))
            for x in range(left, right):
                t, nx, ny, nz = intersect(kind, origin, _plus(middle, across, (x + 0.5 - width / 2) * step), size)
                if near <= t < surfaces[y, x, 0]:
                    _keep(surfaces, geoms, y, x, geom, t, _rotate(to_camera, (nx, ny, nz)))
    return surfaces, geoms


@_compiled
def shade(
    surfaces: np.ndarray,
    geoms: np.ndarray,
    colours: np.ndarray,
    background: np.ndarray,
    ambient: np.ndarray,
    headlight: np.ndarray,
    diffuse: np.ndarray,
    directional: np.ndarray,
    light_positions: np.ndarray,
    light_directions: np.ndarray,
    eye: np.ndarray,
    view: np.ndarray,
    focal: float,
) -> np.ndarray:
    """Light the surfaces by Lambert's law. Returns uint8 RGB `[H, W, 3]`."""
    height, width = geoms.shape
    to_camera = view.reshape(3, 3).T
    sources = np.empty((len(diffuse), 3))  # a unit vector towards the light, or its position
    for k in range(len(diffuse)):
        if directional[k]:
            source = _plus((0.0, 0.0, 0.0), _row(light_directions, k), -1.0)
        else:
            source = _plus(_row(light_positions, k), (eye[0], eye[1], eye[2]), -1.0)
        sources[k, 0], sources[k, 1], sources[k, 2] = _rotate(to_camera, source)
    image = np.empty((height, width, 3), np.uint8)
    for y in range(height):
        for x in range(width):
            geom = geoms[y, x]
            colour = background[0], background[1], background[2]
            if geom >= 0:
                normal = surfaces[y, x, 1], surfaces[y, x, 2], surfaces[y, x, 3]
                normal = _plus((0.0, 0.0, 0.0), normal, 1 / sqrt(_dot(normal, normal)))
                light = ambient[0], ambient[1], ambient[2]
                light = _plus(light, (headlight[0], headlight[1], headlight[2]), max(normal[2], 0.0))
                for k in range(len(diffuse)):
                    cosine = _dot(normal, _row(sources, k))
                    if not directional[k]:
                        ray = (x + 0.5 - width / 2) / focal, (height / 2 - y - 0.5) / focal, -1.0
                        towards = _plus(_row(sources, k), ray, -surfaces[y, x, 0])
                        cosine = _dot(normal, towards) / sqrt(_dot(towards, towards))
                    light = _plus(light, _row(diffuse, k), max(cosine, 0.0))
                colour = colours[geom, 0] * light[0], colours[geom, 1] * light[1], colours[geom, 2] * light[2]
            image[y, x, 0] = int(min(colour[0], 1.0) * 255 + 0.5)
            image[y, x, 1] = int(min(colour[1], 1.0) * 255 + 0.5)
            image[y, x, 2] = int(min(colour[2], 1.0) * 255 + 0.5)
    return image


@_compiled
def _rectangle(points: np.ndarray, near: float, focal: float, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the (top, bottom, left, right) pixels around the convex hull of `points`, cut at the near plane."""
    left, right, low, high = MISS, -MISS, MISS, -MISS
    for i in range(len(points)):
        a = _row(points, i)
        if -a[2] < near:
            continue
        for j in range(len(points)):
            b, p = _row(points, j), a
            if -b[2] < near:
                p = _plus(a, _plus(b, a, -1.0), (-near - a[2]) / (b[2] - a[2]))
            elif j != i:
                continue
            u, v = p[0] / -p[2], p[1] / -p[2]
            left, right, low, high = min(left, u), max(right, u), min(low, v), max(high, v)
    if left > right:
        return 0, 0, 0, 0
    return (
        ceil(min(max(height / 2 - high * focal - 0.5, 0.0), height)),
        floor(min(max(height / 2 - low * focal + 0.5, 0.0), height)),
        ceil(min(max(width / 2 + left * focal - 0.5, 0.0), width)),
        floor(min(max(width / 2 + right * focal + 0.5, 0.0), width)),
    )


@_compiled
def _draw_triangles(
    geom: int,
    triangles: np.ndarray,
    rotation: np.ndarray,
    position: Vector,
    near: float,
    focal: float,
    surfaces: np.ndarray,
    geoms: np.ndarray,
) -> None:
    height, width = geoms.shape
    points = np.empty((3, 3))
    for triangle in triangles:
        for k in range(3):
            points[k, 0], points[k, 1], points[k, 2] = _plus(_rotate(rotation, _row(triangle, k)), position, 1.0)
        a, b, c = _row(points, 0), _row(points, 1), _row(points, 2)
        ab, bc, ca = _cross(a, b), _cross(b, c), _cross(c, a)
        volume = _dot(a, bc)
        if volume >= 0:  # it faces away
            continue
        normal = _plus(_plus(ab, bc, 1.0), ca, 1.0)
        top, bottom, left, right = _rectangle(points, near, focal, height, width)
        for y in range(top, bottom):
            for x in range(left, right):
                ray = (x + 0.5 - width / 2) / focal, (height / 2 - y - 0.5) / focal, -1.0
                if _dot(ray, ab) <= 0 and _dot(ray, bc) <= 0 and _dot(ray, ca) <= 0:
                    t = volume / _dot(ray, normal)
                    if near <= t < surfaces[y, x, 0]:
                        _keep(surfaces, geoms, y, x, geom, t, normal)


@inlined
def _keep(surfaces: np.ndarray, geoms: np.ndarray, y: int, x: int, geom: int, t: float, n: Vector) -> None:
    geoms[y, x] = geom
    surfaces[y, x, 0], surfaces[y, x, 1], surfaces[y, x, 2], surfaces[y, x, 3] = t, n[0], n[1], n[2]


@inlined
def intersect(kind: int, o: Vector, d: Vector, size: Vector) -> Hit:
    """Return the `t` at which the ray `o + t·d` enters a primitive, or `MISS`, and an outward normal of any length.

    The ray and the normal are in the geom's frame.
    """
    if kind == BOX:
        return _box(o, d, size)
    if kind == PLANE:
        return _plane(o, d, size)
    if kind == SPHERE:
        return _ellipsoid(o, d, (size[0], size[0], size[0]))
    if kind == ELLIPSOID:
        return _ellipsoid(o, d, size)
    return _rod(o, d, size[0], size[1], kind == CAPSULE)


@inlined
def _entry(a: float, half_b: float, c: float) -> float:
    """Return the smaller root of a·t² + 2·half_b·t + c, or `MISS`."""
    discriminant = half_b * half_b - a * c
    return MISS if discriminant < 0 or a < _TINY else (-half_b - sqrt(discriminant)) / a


@inlined
def _plane(o: Vector, d: Vector, size: Vector) -> Hit:
    """Intersect a plane, which is visible only from above. A size of zero means endless."""
    t = -o[2] / d[2] if d[2] < -_TINY else MISS
    if (size[0] > 0 and abs(o[0] + t * d[0]) > size[0]) or (size[1] > 0 and abs(o[1] + t * d[1]) > size[1]):
        t = MISS
    return t, 0.0, 0.0, 1.0


@inlined
def _ellipsoid(o: Vector, d: Vector, radii: Vector) -> Hit:
    ix, iy, iz = 1 / radii[0], 1 / radii[1], 1 / radii[2]
    ox, oy, oz, dx, dy, dz = o[0] * ix, o[1] * iy, o[2] * iz, d[0] * ix, d[1] * iy, d[2] * iz
    t = _entry(dx * dx + dy * dy + dz * dz, ox * dx + oy * dy + oz * dz, ox * ox + oy * oy + oz * oz - 1)
    return t, (ox + t * dx) * ix, (oy + t * dy) * iy, (oz + t * dz) * iz


@inlined
def _rod(o: Vector, d: Vector, radius: float, half: float, round_ends: bool) -> Hit:
    """Intersect a cylinder or a capsule along z."""
    a, c = d[0] * d[0] + d[1] * d[1], o[0] * o[0] + o[1] * o[1] - radius * radius
    t = _entry(a, o[0] * d[0] + o[1] * d[1], c)
    if t == MISS and c > 0:
        return MISS, 0.0, 0.0, 1.0
    z = o[2] if c <= 0 else o[2] + t * d[2]  # where the ray first lies within the radius
    if abs(z) <= half:
        return t, o[0] + t * d[0], o[1] + t * d[1], 0.0
    end = half if z > 0 else -half
    if round_ends:
        return _ellipsoid((o[0], o[1], o[2] - end), d, (radius, radius, radius))
    t = (end - o[2]) / d[2] if d[2] * end < -_TINY * half else MISS
    if t != MISS and (o[0] + t * d[0]) ** 2 + (o[1] + t * d[1]) ** 2 > radius * radius:
        t = MISS
    return t, 0.0, 0.0, end


@inlined
def _slab(origin: float, direction: float, half: float) -> tuple[float, float]:
    inverse = 1 / (direction if abs(direction) > _TINY else _TINY)
    middle, reach = -origin * inverse, half * abs(inverse)
    return middle - reach, middle + reach


@inlined
def _box(o: Vector, d: Vector, size: Vector) -> Hit:
    in_x, out_x = _slab(o[0], d[0], size[0])
    in_y, out_y = _slab(o[1], d[1], size[1])
    in_z, out_z = _slab(o[2], d[2], size[2])
    t = max(in_x, in_y, in_z)
    if t > min(out_x, out_y, out_z):
        return MISS, 0.0, 0.0, 1.0
    if t == in_z:
        return t, 0.0, 0.0, -d[2]
    return (t, -d[0], 0.0, 0.0) if t == in_x else (t, 0.0, -d[1], 0.0)


@inlined
def _rotate(m: np.ndarray, v: Vector) -> Vector:
    return (
        m[0, 0] * v[0] + m[0, 1] * v[1] + m[0, 2] * v[2],
        m[1, 0] * v[0] + m[1, 1] * v[1] + m[1, 2] * v[2],
        m[2, 0] * v[0] + m[2, 1] * v[1] + m[2, 2] * v[2],
    )


@inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def _row(array: np.ndarray, row: int) -> Vector:
    return float(array[row, 0]), float(array[row, 1]), float(array[row, 2])


@inlined
def _plus(a: Vector, b: Vector, scale: float) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]
