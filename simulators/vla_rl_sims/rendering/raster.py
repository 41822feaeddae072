"""The compiled passes: find each pixel's nearest surface, then light it.

Geoms are visited one at a time and only over their rectangle on the screen, so a moving scene needs no
tree. The camera looks along -z with y up; a pixel's ray is (u, v, -1), so `t` along it is depth.
"""

from math import ceil, floor, sqrt

import numpy as np

from vla_rl_sims.numba_cache import cached_jit
from vla_rl_sims.rendering.shapes import MISS, Vector, inlined, intersect

_compiled = cached_jit(fastmath=True, error_model="numpy")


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


@_compiled
def _rectangle(points: np.ndarray, near: float, focal: float, height: int, width: int) -> tuple[int, int, int, int]:
    """The rows and columns covered by the convex hull of `points`, cut at the near plane."""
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
    """Per pixel: (depth, normal in the camera's frame) `[H, W, 4]`, and the geom `[H, W]` or -1."""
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
    """uint8 RGB `[H, W, 3]` by Lambert's law."""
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
