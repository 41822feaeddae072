"""Finds the triangle that each of a pixel's four samples sees.

Screen points are homogeneous, (x w, y w, w) with w the depth, so a triangle that reaches behind the camera needs no
clipping (Olano and Greer, "Triangle scan conversion using 2D homogeneous coordinates", 1997).
"""

import math
from typing import Any

import numpy as np

from vla_rl_sims.rendering.textured.simd import (
    broadcast,
    clamp,
    cross,
    dot,
    floor,
    inlined,
    kernel,
    lanes,
    load,
    load_block,
    magnitude,
    maximum,
    minimum,
    move,
    per_pixel,
    rows_of,
    store,
    where_at_least,
)

_WIDE = 20  # pixels from which it pays to find where each row of a triangle starts and ends
_OVERLAP = -1e-6  # a sample on an edge belongs to both triangles, so that rounding opens no crack


@kernel
def choose_levels(
    boxes: np.ndarray,
    spans: np.ndarray,
    errors: np.ndarray,
    shapes: np.ndarray,
    poses: np.ndarray,
    to_screen: np.ndarray,
    eye: np.ndarray,
    height: int,
    width: int,
    error_per_depth: float,
    corner_cosine: float,
) -> np.ndarray:
    """Return, for each item, the coarsest level whose error is too small to see, or -1 if its box is out of view."""
    chosen = np.empty(len(shapes), np.int64)
    for item in range(len(shapes)):
        shape, screen, pose = shapes[item], rows_of(to_screen, item), rows_of(poses, item)
        middle, half = load(boxes, 2 * shape), load(boxes, 2 * shape + 1)
        centre, offset = move(screen, middle), load(eye, 0) - move(pose, middle)
        inside, nearest, outside, scale = _margins(centre, height, width), centre[2], 0.0, 0.0
        for axis in range(3):
            inside = inside + magnitude(_margins(screen[axis] * half[axis], height, width))
            nearest -= abs(screen[axis][2] * half[axis])
            length = math.sqrt(dot(pose[axis], pose[axis]))
            gap = max(abs(dot(offset, pose[axis])) / length - half[axis] * length, 0.0)
            outside, scale = outside + gap * gap, max(scale, length)
        level = -1
        if inside[0] > 0 and inside[1] > 0 and inside[2] > 0 and inside[3] > 0:
            allowed = error_per_depth * max(nearest, corner_cosine * math.sqrt(outside)) / scale
            level = spans[shape]
            while level + 1 < spans[shape + 1] and errors[level + 1] <= allowed:
                level += 1
        chosen[item] = level
    return chosen


@inlined
def _margins(point: Any, height: int, width: int) -> Any:
    """Return four lanes that are positive where `point` is inside the picture's left, top, right and bottom."""
    return lanes(point[0], point[1], width * point[2] - point[0], height * point[2] - point[1])


@inlined
def edges_of(a: Any, b: Any, c: Any, x: float, y: float) -> Any:
    """Return a triangle's three edge functions, as (d/dx, d/dy, value at `x` and `y`), and its determinant.

    An edge function is a barycentric coordinate over depth, times the determinant.
    """
    origin = lanes(x, y, 0, 0)
    a, b, c = a - origin * a[2], b - origin * b[2], c - origin * c[2]
    opposite_a = cross(b, c - b)
    return opposite_a, cross(c, a - c), cross(a, b - a), dot(a, opposite_a)


@kernel
def rasterise(
    points: np.ndarray,
    faces: np.ndarray,
    levels: np.ndarray,
    to_screen: np.ndarray,
    sampling: np.ndarray,
    near: float,
    winding: float,
    inverse_depth: np.ndarray,
    seen: np.ndarray,
) -> None:
    """Draw each item's level into `inverse_depth` and `seen` (the triangle's number), both float32 `[H, W, 4]`.

    W is a multiple of 4. Triangles are numbered from 1, item after item. `sampling` `[3, 4]` holds the samples' x and y
    within a pixel, and the greatest inverse depth as a function of the screen. `winding` is -1 in a mirror, else 1.
    """
    height, width = seen.shape[:2]
    sample_x, sample_y, limit = load(sampling, 0) + per_pixel(lanes(0, 1, 2, 3)), load(sampling, 1), load(sampling, 2)
    picture = lanes(width, height, width, height)
    vertices, triangles = largest(levels)
    projected = np.empty((vertices, 2, 4), np.float32)  # homogeneous; and (x, y, -x, -y), NaN if too near
    candidates = np.empty(triangles + 1, np.uint32)
    rectangles = np.empty((triangles + 1, 4), np.float32)
    number = 1
    for item in range(len(levels)):
        screen, first = rows_of(to_screen, item), levels[item, 0]
        for vertex in range(levels[item, 1]):
            point = move(screen, load(points, first + vertex))
            store(projected, 2 * vertex, point)
            store(projected, 2 * vertex + 1, where_at_least(point[2], near, _flat(point), math.nan))

        count = 0  # Most triangles face away or fall between samples. They are dropped without a branch.
        for face in range(levels[item, 2], levels[item, 2] + levels[item, 3]):
            p, q, r = _corners(projected, faces, face, 1)
            u, v = q - p, r - p
            area = (u[0] * v[1] - u[1] * v[0]) * np.float32(winding)
            bounds = minimum(minimum(p, q), r)
            if math.isnan(area):
                a, b, c = _corners(projected, faces, face, 0)
                bounds = _cut(_cut(_cut(broadcast(math.inf), a, b, near), b, c, near), c, a, near)
            bounds = floor(clamp(bounds * lanes(1, 1, -1, -1) + lanes(0.125, 0.125, 0.875, 0.875), 0, picture))
            candidates[np.uint64(count)] = face
            store(rectangles, count, bounds)
            count += (not area >= 0) & (bounds[0] < bounds[2]) & (bounds[1] < bounds[3])

        for candidate in range(count):
            face, bounds = candidates[candidate], load(rectangles, candidate)
            left, top, right, bottom = int(bounds[0]) & -4, int(bounds[1]), int(bounds[2]), int(bounds[3])
            a, b, c = _corners(projected, faces, face, 0)
            ea, eb, ec, determinant = edges_of(a, b, c, left, top)
            if not determinant * np.float32(winding) < 0:
                continue
            inverse, ceiling = 1 / broadcast(determinant), limit + lanes(0, 0, dot(limit, lanes(left, top, 0, 0)), 0)
            edges = ea * inverse, eb * inverse, ec * inverse, ceiling
            label, columns = broadcast(number + face - levels[item, 2]), (right - left + 3) & -4
            if columns < _WIDE:
                x, y = 0, 0  # one loop, and so one mispredicted exit
                for _ in range((columns >> 2) * (bottom - top)):
                    _depth_test(
                        inverse_depth, seen, (top + y) * width + left + x, edges, sample_x + x, sample_y + y, label
                    )
                    y += x + 4 == columns
                    x = (x + 4) * (x + 4 != columns)
            else:
                for y in range(bottom - top):
                    start, stop = _span(edges, y, columns)
                    row, across, down = (top + y) * width + left, sample_x + (start & -4), sample_y + y
                    for pixel in range(row + (start & -4), row + stop, 4):
                        _depth_test(inverse_depth, seen, pixel, edges, across, down, label)
                        across = across + 4
        number += levels[item, 3]


@inlined
def largest(levels: np.ndarray) -> tuple[int, int]:
    """Return the most vertices and the most faces of any level."""
    vertices = faces = level = 0
    while level < len(levels):
        vertices, faces, level = max(vertices, levels[level, 1]), max(faces, levels[level, 3]), level + 1
    return vertices, faces


@inlined
def _corners(projected: np.ndarray, faces: np.ndarray, face: int, column: int) -> Any:
    row = np.uint64(face)
    i, j, k = 2 * faces[row, 0] + column, 2 * faces[row, 1] + column, 2 * faces[row, 2] + column
    return load(projected, i), load(projected, j), load(projected, k)


@inlined
def _depth_test(
    inverse_depth: np.ndarray, seen: np.ndarray, pixel: int, edges: Any, x: Any, y: Any, label: Any
) -> None:
    a, b, c, ceiling = edges
    wa, wb, wc = x * a[0] + (y * a[1] + a[2]), x * b[0] + (y * b[1] + b[2]), x * c[0] + (y * c[1] + c[2])
    new, old = wa + wb + wc, load_block(inverse_depth, pixel)
    inside = minimum(minimum(wa, wb), minimum(wc, x * ceiling[0] + (y * ceiling[1] + ceiling[2]) - new))
    new = where_at_least(inside, new * _OVERLAP, new, -1)
    store(seen, pixel, where_at_least(new, old, label, load_block(seen, pixel)))
    store(inverse_depth, pixel, maximum(new, old))


@inlined
def _flat(point: Any) -> Any:
    return lanes(point[0], point[1], point[0], point[1]) * lanes(1, 1, -1, -1) / point[2]


@inlined
def _cut(bounds: Any, a: Any, b: Any, near: float) -> Any:
    """Return `bounds` grown to hold `a`, and the point where the edge to `b` meets the near plane."""
    if a[2] >= near:
        bounds = minimum(_flat(a), bounds)
    if (a[2] >= near) != (b[2] >= near):
        bounds = minimum(_flat(a + (b - a) * ((near - a[2]) / (b[2] - a[2]))), bounds)
    return bounds


@inlined
def _span(edges: Any, row: int, width: int) -> Any:
    """Return the (start, stop) of the pixels in `row` at which all three edge functions may be positive."""
    a, b, c, _ = edges
    slopes, rises = lanes(a[0], b[0], c[0], 0), lanes(a[1], b[1], c[1], 0)
    roots = (0 - (lanes(a[2], b[2], c[2], 0) + rises * row + maximum(rises, 0))) / slopes
    starts = clamp(where_at_least(0, slopes, 0, roots), 0, width)
    stops = clamp(where_at_least(slopes, 0, width, roots + 1), 0, width)
    return int(maximum(maximum(starts[0], starts[1]), starts[2])[0]), int(
        minimum(minimum(stops[0], stops[1]), stops[2])[0]
    )
