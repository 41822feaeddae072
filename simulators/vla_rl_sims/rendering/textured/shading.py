"""Lights the triangles that were seen, and only those, once a vertex."""

import numpy as np

from vla_rl_sims.rendering.textured.compiled import kernel
from vla_rl_sims.rendering.textured.lanes import all_equal, lanes, load, load_block, store
from vla_rl_sims.rendering.textured.lighting import illuminate
from vla_rl_sims.rendering.textured.raster import edges_of, largest
from vla_rl_sims.rendering.textured.vectors import cross, move, rows_of, turn, unit

# The rows of a material `[4, 4]`. The last holds the texture's number (-1: none) and one of the mappings.
COLOUR, FINISH, TEXTURE_SCALE, TEXTURE = range(4)
EXPLICIT, PROJECTED, CUBE = range(3)

# The rows of a surface `[ROWS, 4]`, which is all that a pixel needs to know of its triangle. Texture coordinates with
# a 1, and colours, are divided by depth, which makes them linear on the screen: (d/dx, d/dy, value at the origin).
# The header is a material's last row. The origin is x, y, and whether the triangle belongs to a simplified mesh.
HEADER, ORIGIN, COORDINATES, COLOURS, ROWS = 0, 1, 2, 5, 8


def backdrop(texture: int = -1, directions: np.ndarray | None = None) -> np.ndarray:
    """The surface where no triangle is: nothing, or a cube map in `directions` (d/dx, d/dy, at the top left)."""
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
    """The surfaces of the triangles in `seen`, and each triangle's index among them."""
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
