"""Mipmapped textures, and OpenGL's trilinear lookup in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.simd import (
    broadcast,
    clamp,
    floor,
    inlined,
    kernel,
    lanes,
    next_texel,
    rough_log2,
    texel,
    wwww,
    xxxx,
    xyxy,
    yyyy,
    zzzz,
)

# Levels with more texels a side are dropped. Only furniture, with one image stretched over it, shows the finer ones.
SIDE, FURNITURE_SIDE = 512, 2048
_LEVELS = FURNITURE_SIDE.bit_length() + 1  # the last is repeated, so that every level has a next


class Textures(NamedTuple):
    texels: np.ndarray  # uint8 [N, 4]. Each image has a border of one texel, so that a lookup need not wrap
    levels: np.ndarray  # int32 [T * _LEVELS, 4]: first texel, width, height, texels from one cube face to the next


def mipmaps(model: mujoco.MjModel, texture: int, side: int) -> Textures:
    """Return the mipmap levels of one texture, the largest with at most `side` texels a side."""
    width, height = int(model.tex_width[texture]), int(model.tex_height[texture])
    channels = int(model.tex_nchannel[texture])
    flat = int(model.tex_type[texture]) == int(mujoco.mjtTexture.mjTEXTURE_2D)
    data = model.tex_data[model.tex_adr[texture] :][: width * height * channels]
    faces = data.reshape(-1, height if flat else width, width, channels)
    while max(faces.shape[1:3]) > side:
        faces = _halve(faces)
    images, levels, total = [], np.zeros((_LEVELS, 4), np.int32), 0
    for level in range(_LEVELS):
        image = _bordered(faces, flat)
        levels[level:] = total, faces.shape[2], faces.shape[1], image[0].size // 4 if len(faces) > 1 else 0
        images.append(image.reshape(-1, 4))
        total += len(images[-1])
        if max(faces.shape[1:3]) == 1:
            break
        faces = _halve(faces)
    return Textures(np.concatenate(images), levels)


def pack_textures(textures: Sequence[Textures]) -> Textures:
    levels = np.concatenate([np.empty((0, 4), np.int32), *(each.levels for each in textures)])
    levels[:, 0] += np.cumsum([0, *(len(each.texels) for each in textures)])[:-1].repeat(_LEVELS)
    return Textures(np.concatenate([np.empty((0, 4), np.uint8), *(each.texels for each in textures)]), levels)


def _bordered(faces: np.ndarray, repeats: bool) -> np.ndarray:
    count, height, width, channels = faces.shape
    image = np.full((count, height + 2, width + 2, 4), 255, np.uint8)
    for channel in range(3):
        image[:, 1:-1, 1:-1, channel] = faces[..., channel if channels >= 3 else 0]
    before, after = (-2, 1) if repeats else (1, -2)
    image[:, 0], image[:, -1] = image[:, before], image[:, after]
    image[:, :, 0], image[:, :, -1] = image[:, :, before], image[:, :, after]
    return image


@kernel
def _halve(faces: np.ndarray) -> np.ndarray:
    """Return the next level of `[N, H, W, C]`, by a bilinear lookup at each new texel's centre in 8-bit fixed point."""
    count, height, width, channels = faces.shape
    half = np.empty((count, max(height // 2, 1), max(width // 2, 1), channels), np.uint8)
    rows, new_rows = faces.reshape(count * height, width * channels), half.reshape(count * half.shape[1], -1)
    blend = np.empty(width * channels, np.uint16)
    taps = np.empty((new_rows.shape[1], 3), np.uint32)  # two places in a row, and the second's weight
    for i in range(len(taps)):
        at = (2 * (i // channels) + 1) * width * 128 // half.shape[2] - 128
        left, right = at >> 8, min((at >> 8) + 1, width - 1)
        taps[i, 0], taps[i, 1], taps[i, 2] = left * channels + i % channels, right * channels + i % channels, at & 255
    for y in range(len(new_rows)):
        at, top = (2 * (y % half.shape[1]) + 1) * height * 128 // half.shape[1] - 128, y // half.shape[1] * height
        upper, lower, row = rows[top + (at >> 8)], rows[top + min((at >> 8) + 1, height - 1)], new_rows[y]
        for i in range(len(blend)):
            blend[i] = upper[i] * (256 - (at & 255)) + lower[i] * (at & 255)
        for i in range(len(taps)):
            row[i] = (blend[taps[i, 0]] * (256 - taps[i, 2]) + blend[taps[i, 1]] * np.int64(taps[i, 2]) + 32768) >> 16
    return half


@inlined
def cube_face(direction: Any) -> int:
    """Return the face of a cube map that `direction` meets: 0 to 5 for +x, -x, +y, -y, +z and -z."""
    x, y, z = abs(direction[0]), abs(direction[1]), abs(direction[2])
    axis = 0 if x >= y and x >= z else 1 if y >= z else 2
    return 2 * axis + (direction[axis] < 0)


@inlined
def on_face(v: Any, face: int) -> Any:
    """Return the homogeneous texture coordinates (s q, t q, 0, q) of the direction `v` on a cube map's `face`."""
    sign = np.float32(1 - 2 * (face & 1))
    if face < 2:
        flat = lanes(-sign * v[2], -v[1], 0, sign * v[0])
    elif face < 4:
        flat = lanes(v[0], sign * v[2], 0, sign * v[1])
    else:
        flat = lanes(sign * v[0], -v[1], 0, sign * v[2])
    return (flat + flat[3]) * 0.5


@inlined
def sampler(levels: np.ndarray, texture: int, face: int, at: Any, dx: Any, dy: Any) -> Any:
    """Choose two mipmap levels and their blend, for homogeneous coordinates that change by `dx` and `dy` a pixel."""
    inverse = 1 / wwww(at)
    dx, dy = dx - at * inverse * dx[3], dy - at * inverse * dy[3]
    first = np.uint64(texture * _LEVELS)
    width, height = levels[first, 1], levels[first, 2]
    steps = lanes(dx[0], dx[1], dy[0], dy[1]) * inverse * lanes(width, height, width, height)
    steps = steps * steps
    detail = clamp(broadcast(rough_log2(max(steps[0] + steps[1], steps[2] + steps[3]))) * 0.5, 0, _LEVELS - 2)
    fine, coarse = first + np.uint64(detail[0]), first + np.uint64(detail[0]) + np.uint64(1)
    starts = levels[fine, 0] + face * levels[fine, 3], levels[coarse, 0] + face * levels[coarse, 3]
    sizes = lanes(levels[fine, 1], levels[fine, 2], levels[coarse, 1], levels[coarse, 2])
    return starts, (levels[fine, 1] + 2, levels[coarse, 1] + 2), sizes, (detail - floor(detail))[0]


@inlined
def look_up(texels: np.ndarray, chosen: Any, at: Any) -> Any:
    """Return RGBA from 0 to 255 for a pixel or a block, from the levels that `sampler` has `chosen`. It wraps at 1."""
    starts, strides, sizes, share = chosen
    at = xyxy(at)
    at = (at - floor(at)) * sizes + 0.5
    whole = floor(at)
    part = at - whole
    colour = _bilinear(texels, starts[0], strides[0], yyyy(whole) * strides[0] + whole, xxxx(part), yyyy(part))
    if share > 0:
        coarse = _bilinear(
            texels, starts[1], strides[1], wwww(whole) * strides[1] + zzzz(whole), zzzz(part), wwww(part)
        )
        colour = colour + (coarse - colour) * share
    return colour


@inlined
def _bilinear(texels: np.ndarray, start: int, stride: int, offset: Any, across: Any, down: Any) -> Any:
    upper, lower = texel(texels, start, offset), texel(texels, start + stride, offset)
    upper = upper + (next_texel(texels, start, offset) - upper) * across
    lower = lower + (next_texel(texels, start + stride, offset) - lower) * across
    return upper + (lower - upper) * down
