"""Colours the rasterised triangles: OpenGL's fixed-function lighting for each vertex, then textures for each pixel.

Only visible triangles are lit. As in multisampling, a triangle is textured once a pixel, however many samples see it.
"""

import math
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.raster import edges_of, largest
from vla_rl_sims.rendering.textured.simd import (
    all_equal,
    broadcast,
    clamp,
    cross,
    dot,
    inlined,
    kernel,
    lanes,
    load,
    load_block,
    load_rgb,
    move,
    per_pixel,
    rows_of,
    store,
    store_rgb,
    turn,
    unit,
    where_at_least,
    wwww,
)
from vla_rl_sims.rendering.textured.textures import cube_face, look_up, on_face, sampler

# The rows of a material `[4, 4]`. The last holds the texture's number (-1: none) and one of the mappings.
COLOUR, FINISH, TEXTURE_SCALE, TEXTURE = range(4)
EXPLICIT, PROJECTED, CUBE = range(3)

# The rows of a surface `[ROWS, 4]`, which is all that a pixel needs to know of its triangle. Texture coordinates with
# a 1, and colours, are divided by depth, which makes them linear on the screen: (d/dx, d/dy, value at the origin).
# The header is a material's last row. The origin is x, y, and whether the triangle belongs to a simplified mesh.
HEADER, ORIGIN, COORDINATES, COLOURS, ROWS = 0, 1, 2, 5, 8

_MAX_LIGHTS = 8
_POSITION, _DIRECTION, _AMBIENT, _DIFFUSE, _SPECULAR, _CONE, _ATTENUATION = range(7)
_LIGHT_ROWS = 7

_INSIDE_FACE = 0.0, 1 - 2.0**-20
_ANYWHERE = -(2.0**20), 2.0**20


class Lights:
    """The headlight and the active lights, as a table `[N, _LIGHT_ROWS, 4]` for `illuminate`."""

    def __init__(self, model: mujoco.MjModel) -> None:
        head = model.vis.headlight
        self._ids = np.flatnonzero(model.light_active)[: _MAX_LIGHTS - bool(head.active)]
        self._table = np.zeros((1 + len(self._ids), _LIGHT_ROWS, 4), np.float32)
        if head.active:
            self._table[0, _AMBIENT : _SPECULAR + 1, :3] = head.ambient, head.diffuse, head.specular
        elif len(self._ids) == 0:
            self._table[0, _AMBIENT, :3] = 0.3
        if hasattr(model, "light_type"):  # from MuJoCo 3.3.3
            spot = model.light_type != int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        else:
            spot = model.light_directional == 0
        for light, i in zip(self._table[1:], self._ids, strict=True):
            light[_AMBIENT : _SPECULAR + 1, :3] = (
                model.light_ambient[i],
                model.light_diffuse[i],
                model.light_specular[i],
            )
            light[_CONE, :3] = spot[i], math.cos(math.radians(model.light_cutoff[i])), model.light_exponent[i]
            light[_ATTENUATION, :3] = model.light_attenuation[i]

    def placed(self, positions: np.ndarray, directions: np.ndarray, gaze: np.ndarray) -> np.ndarray:
        """Return the table with the lights at these world poses, and the headlight pointing along `gaze`."""
        table = self._table.copy()
        table[0, _DIRECTION, :3] = gaze
        table[1:, _POSITION, :3], table[1:, _DIRECTION, :3] = positions[self._ids], directions[self._ids]
        return table


def backdrop(texture: int = -1, directions: np.ndarray | None = None) -> np.ndarray:
    """Return the surface behind all triangles: nothing, or a cube map in `directions` (d/dx, d/dy, at top left)."""
    surface = np.zeros((ROWS, 4), np.float32)
    surface[HEADER, :2], surface[COORDINATES + 2, 3] = (texture, CUBE), 1
    if texture >= 0:
        surface[COORDINATES:COLOURS, :3], surface[COLOURS + 2] = directions, 1
    return surface


@kernel
def light_surfaces(
    points: np.ndarray,
    normals: np.ndarray,
    faces: np.ndarray,
    levels: np.ndarray,
    poses: np.ndarray,
    to_screen: np.ndarray,
    materials: np.ndarray,
    lights: np.ndarray,
    eye: np.ndarray,
    background: np.ndarray,
    seen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Light the triangles in `seen`. Returns their surfaces `[N, ROWS, 4]`, and each triangle's index among them."""
    triangles = 1
    for item in range(len(levels)):
        triangles += levels[item, 3]
    slots = np.zeros(triangles, np.int32)  # at first, a pixel that sees the triangle, counted from 1
    height, width = seen.shape[:2]
    for block in range(0, height * width, 4):
        if block == 0 or not all_equal(load_block(seen, block), load(seen, block - 1)):
            for pixel in range(block, block + 4):
                four = load(seen, pixel)
                for sample in range(4):
                    slots[np.uint32(four[sample])] = pixel + 1
    slots[0], count = 0, 1
    for triangle in range(triangles):
        count += slots[triangle] > 0
    surfaces = np.empty((count, ROWS, 4), np.float32)
    for row in range(ROWS):
        store(surfaces, row, load(background, row))

    vertices = np.empty((largest(levels)[0], 3, 4), np.float32)  # screen point, texture coordinates, colour
    lit_for = np.zeros(len(vertices), np.int32)  # the item, counted from 1
    triangle, count = 0, 1
    for item in range(len(levels)):
        pose, screen, material = rows_of(poses, item), rows_of(to_screen, item), rows_of(materials, item)
        for_normals = cross(pose[1], pose[2]), cross(pose[2], pose[0]), cross(pose[0], pose[1])
        mapping, alpha = material[TEXTURE][1], material[COLOUR][3]
        for face in range(levels[item, 2], levels[item, 2] + levels[item, 3]):
            triangle += 1
            if slots[triangle] == 0:
                continue
            for corner in range(3):
                vertex = faces[face, corner]
                if lit_for[vertex] == item + 1:
                    continue
                lit_for[vertex] = item + 1
                point, normal = load(points, levels[item, 0] + vertex), load(normals, levels[item, 0] + vertex)
                at = lanes(point[3], normal[3], 0, 0) if mapping == EXPLICIT else point * material[TEXTURE_SCALE]
                at = at - (0.5 if mapping == PROJECTED else 0.0)
                normal = unit(turn(for_normals, normal))
                lit = illuminate(lights, load(eye, 0), move(pose, point), normal, material[COLOUR], material[FINISH])
                store(vertices, 3 * vertex, move(screen, point))
                store(vertices, 3 * vertex + 1, lanes(at[0], at[1], at[2], 1))
                store(vertices, 3 * vertex + 2, lanes(lit[0], lit[1], lit[2], 1) * alpha)
            a, b, c = 3 * faces[face, 0], 3 * faces[face, 1], 3 * faces[face, 2]
            y = np.uint32(slots[triangle] - 1) // np.uint32(width)
            x = slots[triangle] - 1 - y * width
            ea, eb, ec, determinant = edges_of(load(vertices, a), load(vertices, b), load(vertices, c), x, y)
            ea, eb, ec = ea / determinant, eb / determinant, ec / determinant
            store(surfaces, ROWS * count + HEADER, material[TEXTURE])
            store(surfaces, ROWS * count + ORIGIN, lanes(x, y, levels[item, 4], 0))
            for row, attribute in ((COORDINATES, 1), (COLOURS, 2)):
                va, vb, vc = load(vertices, a + attribute), load(vertices, b + attribute), load(vertices, c + attribute)
                for term in range(3):
                    store(surfaces, ROWS * count + row + term, va * ea[term] + vb * eb[term] + vc * ec[term])
            slots[triangle] = count
            count += 1
    return surfaces, slots


@inlined
def illuminate(lights: np.ndarray, eye: Any, point: Any, normal: Any, colour: Any, finish: Any) -> Any:
    """Return a vertex's RGB from 0 to 1. `finish` is the material's emission, specular strength and exponent."""
    towards_eye = unit(eye - point)
    total = colour * finish[0]
    for light in range(len(lights)):
        first = light * _LIGHT_ROWS
        cone, towards = load(lights, first + _CONE), 0 - load(lights, first + _DIRECTION)
        strength = np.float32(1)
        if cone[0]:
            offset = load(lights, first + _POSITION) - point
            distance = math.sqrt(dot(offset, offset))
            cosine, towards = dot(offset, towards) / distance, offset / distance
            if not cosine >= cone[1]:
                continue
            fading = dot(load(lights, first + _ATTENUATION), lanes(1, distance, distance * distance, 0))
            strength = _power(cosine, cone[2]) / fading
        lit, facing = load(lights, first + _AMBIENT) * colour, dot(normal, towards)
        if facing > 0:
            lit = lit + load(lights, first + _DIFFUSE) * colour * facing
            gleam = _power(dot(normal, unit(towards + towards_eye)), finish[2])
            lit = lit + load(lights, first + _SPECULAR) * (finish[1] * gleam)
        total = total + lit * strength
    return clamp(total, 0, 1)


@inlined
def _power(cosine: Any, exponent: Any) -> Any:
    if exponent * (np.float32(1) - cosine) > 8:  # under e^-8
        return np.float32(0)
    return max(cosine, np.float32(0)) ** exponent


@kernel
def paint(
    surfaces: np.ndarray,
    slots: np.ndarray,
    texels: np.ndarray,
    texture_levels: np.ndarray,
    sampling: np.ndarray,
    seen: np.ndarray,
    longest_run: int,
    covers: bool,
    image: np.ndarray,
) -> None:
    """Add the mean of each pixel's samples to uint8 `image`. If it `covers`, what was there fades by its alpha.

    A run of pixels that see one triangle shares its mipmap levels.
    """
    height, width = seen.shape[:2]
    sample_x, sample_y, fading = load(sampling, 0), load(sampling, 1), broadcast(covers / 255)
    totals, block = np.empty((width + 3, 4), np.float32), per_pixel(lanes(0, 1, 2, 3))  # a run's last block overhangs
    for y in range(height):
        row = y * width
        x, waiting, total = 0, load(seen, row), broadcast(0)
        while x < width:
            triangle = max(max(waiting[0], waiting[1]), max(waiting[2], waiting[3]))
            first = ROWS * slots[np.uint32(triangle)]
            origin, header = load(surfaces, first + ORIGIN), load(surfaces, first + HEADER)
            count, weight, offset = 1, broadcast(1), lanes(x, y, 0, 0) - origin + 0.5
            if all_equal(waiting, triangle):
                count = _run(seen, row + x, min(longest_run, width - x), triangle)
            else:
                share = where_at_least(waiting, triangle, 0.25, 0)
                weight = broadcast(_sum(share))
                if origin[2]:  # OpenGL extrapolates to the centre, but from a simplified sliver that is mere noise
                    offset = offset - 0.5 + lanes(_sum(share * sample_x), _sum(share * sample_y), 0, 0) / weight

            at, dx, dy = _linear(surfaces, first + COORDINATES, offset)
            tint, tint_dx, _ = _linear(surfaces, first + COLOURS, offset)
            inverse_depth, inverse_depth_dx = wwww(at), wwww(dx)
            face, (low, high) = 0, _ANYWHERE
            if header[1] == CUBE:
                face, (low, high) = cube_face(at), _INSIDE_FACE
                count = count if cube_face(at + dx * (count - 1)) == face else 1
                at, dx, dy = on_face(at, face), on_face(dx, face), on_face(dy, face)
            textured, chosen = header[0] >= 0, ((0, 0), (0, 0), broadcast(0), np.float32(0))
            if textured:
                chosen = sampler(texture_levels, int(header[0]), face, at + dx * (broadcast(count - 1) * 0.5), dx, dy)

            if count == 1:
                found = look_up(texels, chosen, clamp(at / wwww(at), low, high)) if textured else broadcast(255)
                total = total + clamp(tint / inverse_depth, 0, 1) * weight * found
                store(totals, x, total)
            else:
                ahead = block
                for pixel in range(x, x + count, 4):
                    colour, there = (
                        clamp((tint + tint_dx * ahead) / (inverse_depth + inverse_depth_dx * ahead), 0, 1),
                        at + dx * ahead,
                    )
                    if textured:
                        store(totals, pixel, colour * look_up(texels, chosen, clamp(there / wwww(there), low, high)))
                    else:
                        store(totals, pixel, colour * 255)
                    ahead = ahead + 4

            waiting = where_at_least(waiting, triangle, -1, waiting)
            if all_equal(waiting, -1):
                x += count
                waiting, total = load(seen, row + min(x, width - 1)), broadcast(0)

        for x in range(0, width, 4):
            added = load_block(totals, x)
            store_rgb(
                image, row + x, clamp(added + load_rgb(image, row + x) * (1 - fading * wwww(added)) + 0.5, 0, 255)
            )


@inlined
def _run(seen: np.ndarray, pixel: int, room: int, triangle: float) -> int:
    """Return how many pixels, from `pixel` on and at most `room`, see only `triangle`."""
    count = 0
    while count + 4 <= room and all_equal(load_block(seen, pixel + count), triangle):
        count += 4
    while count < room and all_equal(load(seen, pixel + count), triangle):
        count += 1
    return count


@inlined
def _sum(four: Any) -> Any:
    return (four[0] + four[2]) + (four[1] + four[3])


@inlined
def _linear(surfaces: np.ndarray, row: int, offset: Any) -> Any:
    """Return a linear function's value at `offset`, and its two derivatives."""
    dx, dy = load(surfaces, row), load(surfaces, row + 1)
    return load(surfaces, row + 2) + dx * offset[0] + dy * offset[1], dx, dy
