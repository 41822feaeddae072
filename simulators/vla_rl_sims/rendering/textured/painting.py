"""Pixels from lit surfaces. As in multisampling, a triangle is textured once a pixel, however many samples see it."""

from typing import Any

import numpy as np

from vla_rl_sims.rendering.textured.lanes import (
    all_equal,
    clamp,
    floor,
    inlined,
    kernel,
    lanes,
    load,
    spread,
    store,
    where_at_least,
)
from vla_rl_sims.rendering.textured.shading import COLOURS, COORDINATES, CUBE, HEADER, ORIGIN, ROWS
from vla_rl_sims.rendering.textured.textures import cube_face, look_up, on_face, sampler

_INSIDE_FACE = 0.0, 1 - 2.0**-20
_ANYWHERE = -(2.0**20), 2.0**20


@kernel
def paint(
    surfaces: np.ndarray,
    slots: np.ndarray,
    texels: np.ndarray,
    texture_levels: np.ndarray,
    optics: np.ndarray,
    seen: np.ndarray,
    longest_run: int,
    covers: bool,
    image: np.ndarray,
) -> None:
    """Add the mean of each pixel's samples to uint8 `image`. If it `covers`, what was there fades by its alpha.

    A run of pixels that see one triangle shares its mipmap levels.
    """
    height, width = seen.shape[:2]
    sample_x, sample_y, fading = load(optics, 0), load(optics, 1), spread(covers / 255)
    totals, channels = np.empty((width, 4), np.float32), image.reshape(image.size)
    for y in range(height):
        row = y * width
        for x in range(width):
            store(totals, x, 0)
        x, waiting = 0, load(seen, row)
        while x < width:
            triangle = max(max(waiting[0], waiting[1]), max(waiting[2], waiting[3]))
            first = ROWS * slots[np.uint32(triangle)]
            origin, header = load(surfaces, first + ORIGIN), load(surfaces, first + HEADER)
            count, weight, offset = 1, spread(1), lanes(x, y, 0, 0) - origin + 0.5
            if all_equal(waiting, triangle):
                room = min(longest_run, width - x)
                while count < room and all_equal(load(seen, row + x + count), triangle):
                    count += 1
            else:
                share = where_at_least(waiting, triangle, 0.25, 0)
                weight = spread(_sum(share))
                if origin[2]:  # OpenGL extrapolates to the centre, but from a simplified sliver that is mere noise
                    offset = offset - 0.5 + lanes(_sum(share * sample_x), _sum(share * sample_y), 0, 0) / weight

            at, dx, dy = _linear(surfaces, first + COORDINATES, offset)
            if header[1] == CUBE and cube_face(at) != cube_face(at + dx * (count - 1)):
                count = 1
            tint, tint_dx, _ = _linear(surfaces, first + COLOURS, offset)
            colour = clamp(tint / at[3], 0, 1) * weight
            change = spread(0)
            if count > 1:
                change = (clamp((tint + tint_dx * (count - 1)) / (at + dx * (count - 1))[3], 0, 1) - colour) / (
                    count - 1
                )
            if header[0] < 0:
                for pixel in range(x, x + count):
                    store(totals, pixel, load(totals, pixel) + colour * 255)
                    colour = colour + change
            else:
                face, (low, high) = 0, _ANYWHERE
                if header[1] == CUBE:
                    face, (low, high) = cube_face(at), _INSIDE_FACE
                    at, dx, dy = on_face(at, face), on_face(dx, face), on_face(dy, face)
                middle = at + dx * (spread(count - 1) * 0.5)
                inverse = 1 / spread(middle[3])
                middle = middle * inverse
                steps = (dx - middle * dx[3]) * inverse, (dy - middle * dy[3]) * inverse
                chosen = sampler(texture_levels, int(header[0]), face, steps[0], steps[1])
                for pixel in range(x, x + count):
                    flat = clamp(at / at[3], low, high)
                    store(totals, pixel, load(totals, pixel) + colour * look_up(texels, chosen, flat - floor(flat)))
                    at, colour = at + dx, colour + change

            waiting = where_at_least(waiting, triangle, -1, waiting)
            if all_equal(waiting, -1):
                x += count
                waiting = load(seen, row + min(x, width - 1))

        for x in range(width):
            red, green, blue = np.uint64(3 * (row + x)), np.uint64(3 * (row + x) + 1), np.uint64(3 * (row + x) + 2)
            total = load(totals, x)
            total = total + lanes(channels[red], channels[green], channels[blue], 0) * (1 - fading * total[3])
            total = clamp(total + 0.5, 0, 255)
            channels[red], channels[green], channels[blue] = np.int32(total[0]), np.int32(total[1]), np.int32(total[2])


@inlined
def _sum(four: Any) -> Any:
    return (four[0] + four[2]) + (four[1] + four[3])


@inlined
def _linear(surfaces: np.ndarray, row: int, offset: Any) -> Any:
    """A linear function's value at `offset`, and its two derivatives."""
    dx, dy = load(surfaces, row), load(surfaces, row + 1)
    return load(surfaces, row + 2) + dx * offset[0] + dy * offset[1], dx, dy
