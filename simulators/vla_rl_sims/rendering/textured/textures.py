"""Mipmapped textures, and OpenGL's trilinear lookup in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.lanes import clamp, floor, inlined, kernel, lanes, load_bytes, rough_log2, spread

MAX_SIDE = 1024  # larger levels are dropped
_LEVELS = MAX_SIDE.bit_length() + 1  # the last is repeated, so that every level has a next


class Textures(NamedTuple):
    texels: np.ndarray  # uint8 [N, 4]. Each image has a border of one texel, so that a lookup need not wrap
    levels: np.ndarray  # int32 [T * _LEVELS, 4]: first texel, width, height, texels from one cube face to the next


def mipmaps(model: mujoco.MjModel, ids: Sequence[int]) -> Textures:
    images, levels, total = [np.empty((0, 4), np.uint8)], np.zeros((len(ids), _LEVELS, 4), np.int32), 0
    for chain, texture in zip(levels, ids, strict=True):
        width, height = int(model.tex_width[texture]), int(model.tex_height[texture])
        channels = int(model.tex_nchannel[texture])
        flat = int(model.tex_type[texture]) == int(mujoco.mjtTexture.mjTEXTURE_2D)
        data = model.tex_data[model.tex_adr[texture] :][: width * height * channels]
        faces = data.reshape(-1, height if flat else width, width, channels)
        while max(faces.shape[1:3]) > MAX_SIDE:
            faces = _halve(faces)
        for level in range(_LEVELS):
            image = _bordered(faces, flat)
            chain[level:] = total, faces.shape[2], faces.shape[1], image[0].size // 4 if len(faces) > 1 else 0
            images.append(image.reshape(-1, 4))
            total += len(images[-1])
            if max(faces.shape[1:3]) == 1:
                break
            faces = _halve(faces)
    return Textures(np.concatenate(images), levels.reshape(-1, 4))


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
    """The next level of `[N, H, W, C]`: a bilinear lookup at each new texel's centre, in 8-bit fixed point."""
    count, height, width, channels = faces.shape
    half = np.empty((count, max(height // 2, 1), max(width // 2, 1), channels), np.uint8)
    rows = faces.reshape(count * height, width * channels)
    blend = np.empty(width * channels, np.uint16)
    across = (width << 24) // half.shape[2]
    for face in range(count):
        for y in range(half.shape[1]):
            at = (2 * y + 1) * height * 128 // half.shape[1] - 128
            upper, lower = rows[face * height + (at >> 8)], rows[face * height + min((at >> 8) + 1, height - 1)]
            for i in range(len(blend)):
                blend[i] = upper[i] * (256 - (at & 255)) + lower[i] * (at & 255)
            for x in range(half.shape[2]):
                at = ((2 * x + 1) * across >> 17) - 128
                left, right = (at >> 8) * channels, min((at >> 8) + 1, width - 1) * channels
                for channel in range(channels):
                    mixed = blend[left + channel] * (256 - (at & 255)) + blend[right + channel] * (at & 255)
                    half[face, y, x, channel] = (mixed + 32768) >> 16
    return half


@inlined
def cube_face(direction: Any) -> int:
    """0 to 5 for +x, -x, +y, -y, +z and -z."""
    x, y, z = abs(direction[0]), abs(direction[1]), abs(direction[2])
    axis = 0 if x >= y and x >= z else 1 if y >= z else 2
    return 2 * axis + (direction[axis] < 0)


@inlined
def on_face(v: Any, face: int) -> Any:
    """Homogeneous texture coordinates (s q, t q, 0, q) of a direction, on one face of an OpenGL cube map."""
    sign = np.float32(1 - 2 * (face & 1))
    if face < 2:
        flat = lanes(-sign * v[2], -v[1], 0, sign * v[0])
    elif face < 4:
        flat = lanes(v[0], sign * v[2], 0, sign * v[1])
    else:
        flat = lanes(sign * v[0], -v[1], 0, sign * v[2])
    return (flat + flat[3]) * 0.5


@inlined
def sampler(levels: np.ndarray, texture: int, face: int, dx: Any, dy: Any) -> Any:
    """The two levels for coordinates that change by `dx` and `dy` from pixel to pixel, and the second's share."""
    first = np.uint64(texture * _LEVELS)
    width, height = levels[first, 1], levels[first, 2]
    steps = lanes(dx[0], dx[1], dy[0], dy[1]) * lanes(width, height, width, height)
    steps = steps * steps
    detail = clamp(spread(rough_log2(max(steps[0] + steps[1], steps[2] + steps[3]))) * 0.5, 0, _LEVELS - 2)
    fine, coarse = first + np.uint64(detail[0]), first + np.uint64(detail[0]) + np.uint64(1)
    starts = levels[fine, 0] + face * levels[fine, 3], levels[coarse, 0] + face * levels[coarse, 3]
    sizes = lanes(levels[fine, 1], levels[fine, 2], levels[coarse, 1], levels[coarse, 2])
    return starts, (levels[fine, 1] + 2, levels[coarse, 1] + 2), sizes, detail - floor(detail)


@inlined
def look_up(texels: np.ndarray, chosen: Any, at: Any) -> Any:
    """RGBA from 0 to 255, with a `sampler`, at coordinates from 0 to 1."""
    starts, strides, sizes, share = chosen
    at = lanes(at[0], at[1], at[0], at[1]) * sizes + 0.5
    part = at - floor(at)
    colour = _bilinear(texels, starts[0] + int(at[1]) * strides[0] + int(at[0]), strides[0], part[0], part[1])
    if share[0] > 0:
        coarse = _bilinear(texels, starts[1] + int(at[3]) * strides[1] + int(at[2]), strides[1], part[2], part[3])
        colour = colour + (coarse - colour) * share
    return colour


@inlined
def _bilinear(texels: np.ndarray, index: int, stride: int, across: float, down: float) -> Any:
    upper, lower = load_bytes(texels, index), load_bytes(texels, index + stride)
    upper = upper + (load_bytes(texels, index + 1) - upper) * across
    lower = lower + (load_bytes(texels, index + stride + 1) - lower) * across
    return upper + (lower - upper) * down
