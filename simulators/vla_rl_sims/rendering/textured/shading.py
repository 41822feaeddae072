"""Colours for the triangles that were seen: lit once a vertex, and textured once a triangle and pixel."""

from typing import Any

import numpy as np

from vla_rl_sims.rendering.textured.lanes import (
    clamp,
    cross,
    inlined,
    kernel,
    lanes,
    load,
    move,
    rows_of,
    spread,
    store,
    turn,
    unit,
    where_at_least,
)
from vla_rl_sims.rendering.textured.lighting import illuminate
from vla_rl_sims.rendering.textured.raster import edges_of
from vla_rl_sims.rendering.textured.textures import look_up

# The rows of a material `[4, 4]`. The last holds the texture's number (-1: none) and one of the mappings.
COLOUR, FINISH, TEXTURE_SCALE, TEXTURE = range(4)
EXPLICIT, PROJECTED, CUBE = range(3)

# The rows of a surface `[_ROWS, 4]`, which is all that a pixel needs to know of its triangle. Texture coordinates with
# a 1, and colours, are divided by depth, which makes them linear on the screen: (d/dx, d/dy, value at the origin).
_HEADER, _COORDINATES, _COLOURS, _ROWS = 0, 1, 4, 7  # the header is the origin's x and y, the texture and the mapping


def backdrop(texture: int = -1, directions: np.ndarray | None = None) -> np.ndarray:
    """The surface where no triangle is: nothing, or a cube map in `directions` (d/dx, d/dy, at the top left)."""
    surface = np.zeros((_ROWS, 4), np.float32)
    surface[_HEADER, 2:], surface[_COORDINATES + 2, 3] = (texture, CUBE), 1
    if texture >= 0:
        surface[_COORDINATES:_COLOURS, :3], surface[_COLOURS + 2] = directions, 1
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
    """The surfaces of the triangles in `seen`, and each triangle's index among them."""
    triangles, largest = 1, 0
    for item in range(len(levels)):
        triangles, largest = triangles + levels[item, 3], max(largest, levels[item, 1])
    slots = np.zeros(triangles, np.int32)  # at first, a pixel that sees the triangle, counted from 1
    height, width = seen.shape[:2]
    for pixel in range(height * width):
        four = load(seen, pixel)
        for sample in range(4):
            slots[np.uint32(four[sample])] = pixel + 1
    slots[0], count = 0, 1
    for triangle in range(triangles):
        count += slots[triangle] > 0
    surfaces = np.empty((count, _ROWS, 4), np.float32)
    for row in range(_ROWS):
        store(surfaces, row, load(background, row))

    vertices = np.empty((largest, 3, 4), np.float32)  # screen point, texture coordinates, colour
    lit_for = np.zeros(largest, np.int32)  # the item, counted from 1
    triangle, count = 0, 1
    for item in range(len(levels)):
        pose, screen, material = rows_of(poses, item), rows_of(to_screen, item), rows_of(materials, item)
        for_normals = cross(pose[1], pose[2]), cross(pose[2], pose[0]), cross(pose[0], pose[1])
        texture, mapping, alpha = material[TEXTURE][0], material[TEXTURE][1], material[COLOUR][3]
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
            ea, eb, ec, _ = edges_of(load(vertices, a), load(vertices, b), load(vertices, c), x, y)
            store(surfaces, _ROWS * count + _HEADER, lanes(x, y, texture, mapping))
            for row, attribute in ((_COORDINATES, 1), (_COLOURS, 2)):
                va, vb, vc = load(vertices, a + attribute), load(vertices, b + attribute), load(vertices, c + attribute)
                for term in range(3):
                    store(surfaces, _ROWS * count + row + term, va * ea[term] + vb * eb[term] + vc * ec[term])
            slots[triangle] = count
            count += 1
    return surfaces, slots


@kernel
def paint(
    surfaces: np.ndarray,
    slots: np.ndarray,
    texels: np.ndarray,
    texture_levels: np.ndarray,
    optics: np.ndarray,
    seen: np.ndarray,
    covers: bool,
    image: np.ndarray,
) -> None:
    """Add the mean of each pixel's samples to uint8 `image`. If it `covers`, what was there fades by its alpha."""
    height, width = seen.shape[:2]
    sample_x, sample_y = load(optics, 0), load(optics, 1)
    for y in range(height):
        for x in range(width):
            waiting, total = load(seen, y * width + x), spread(0)
            while True:
                triangle = max(max(waiting[0], waiting[1]), max(waiting[2], waiting[3]))
                if triangle < 0:
                    break
                share = where_at_least(waiting, triangle, 0.25, 0)
                waiting = where_at_least(waiting, triangle, -1, waiting)
                first, weight = _ROWS * slots[np.uint32(triangle)], _sum(share)
                header = load(surfaces, first + _HEADER)
                # At the centroid of the samples, which is inside the triangle however thin it is.
                within = lanes(_sum(share * sample_x), _sum(share * sample_y), 0, 0) / weight
                offset = lanes(x, y, 0, 0) - header + within
                at = _linear(surfaces, first + _COORDINATES, offset)
                depth = 1 / spread(at[3])
                colour = clamp(_linear(surfaces, first + _COLOURS, offset) * depth, 0, 1)
                texel = spread(255)
                if header[2] >= 0:
                    at = at * depth
                    dx, dy = load(surfaces, first + _COORDINATES), load(surfaces, first + _COORDINATES + 1)
                    dx, dy = (dx - at * dx[3]) * depth, (dy - at * dy[3]) * depth
                    texel = look_up(texels, texture_levels, int(header[2]), header[3] == CUBE, at, dx, dy)
                total = total + colour * texel * weight
            before = lanes(image[y, x, 0], image[y, x, 1], image[y, x, 2], 0)
            total = clamp(total + before * (1 - spread(total[3]) * (covers / 255)) + 0.5, 0, 255)
            image[y, x, 0], image[y, x, 1], image[y, x, 2] = int(total[0]), int(total[1]), int(total[2])


@inlined
def _sum(four: Any) -> Any:
    return (four[0] + four[2]) + (four[1] + four[3])


@inlined
def _linear(surfaces: np.ndarray, row: int, offset: Any) -> Any:
    return load(surfaces, row + 2) + load(surfaces, row) * offset[0] + load(surfaces, row + 1) * offset[1]
