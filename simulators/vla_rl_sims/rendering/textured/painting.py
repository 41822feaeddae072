"""Pixels from lit surfaces. As in multisampling, a triangle is textured once a pixel, however many samples see it."""

from typing import Any

import numpy as np

from vla_rl_sims.rendering.textured.compiled import inlined, kernel
from vla_rl_sims.rendering.textured.lanes import (
    all_equal,
    lanes,
    load,
    load_block,
    load_rgb,
    per_pixel,
    spread,
    store,
    store_rgb,
    where_at_least,
    wwww,
)
from vla_rl_sims.rendering.textured.shading import COLOURS, COORDINATES, CUBE, HEADER, ORIGIN, ROWS
from vla_rl_sims.rendering.textured.textures import cube_face, look_up, on_face, sampler
from vla_rl_sims.rendering.textured.vectors import clamp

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
    totals, block = np.empty((width + 3, 4), np.float32), per_pixel(lanes(0, 1, 2, 3))  # a run's last block overhangs
    for y in range(height):
        row = y * width
        x, waiting, total = 0, load(seen, row), spread(0)
        while x < width:
            triangle = max(max(waiting[0], waiting[1]), max(waiting[2], waiting[3]))
            first = ROWS * slots[np.uint32(triangle)]
            origin, header = load(surfaces, first + ORIGIN), load(surfaces, first + HEADER)
            count, weight, offset = 1, spread(1), lanes(x, y, 0, 0) - origin + 0.5
            if all_equal(waiting, triangle):
                count = _run(seen, row + x, min(longest_run, width - x), triangle)
            else:
                share = where_at_least(waiting, triangle, 0.25, 0)
                weight = spread(_sum(share))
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
            textured, chosen = header[0] >= 0, ((0, 0), (0, 0), spread(0), np.float32(0))
            if textured:
                chosen = sampler(texture_levels, int(header[0]), face, at + dx * (spread(count - 1) * 0.5), dx, dy)

            if count == 1:
                found = look_up(texels, chosen, clamp(at / wwww(at), low, high)) if textured else spread(255)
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
                waiting, total = load(seen, row + min(x, width - 1)), spread(0)

        for x in range(0, width, 4):
            added = load_block(totals, x)
            store_rgb(
                image, row + x, clamp(added + load_rgb(image, row + x) * (1 - fading * wwww(added)) + 0.5, 0, 255)
            )


@inlined
def _run(seen: np.ndarray, pixel: int, room: int, triangle: float) -> int:
    """How many pixels from this one on see only `triangle`."""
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
    """A linear function's value at `offset`, and its two derivatives."""
    dx, dy = load(surfaces, row), load(surfaces, row + 1)
    return load(surfaces, row + 2) + dx * offset[0] + dy * offset[1], dx, dy
