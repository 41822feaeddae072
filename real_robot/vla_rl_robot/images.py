"""From a camera's frame to the upright, unmirrored RGB image that a policy expects.

The resize equals Pillow's bilinear one but for rounding. It is written here because the arm waits for it at every
action: it reads the camera's bytes in place, whatever their order, padding and orientation, and takes a third of
Pillow's time for 640×480 pixels and a fifth for 1280×720.
"""

import io
from functools import lru_cache

import numpy as np
from numba import njit
from PIL import Image

from vla_rl.contracts import InputError
from vla_rl_robot.driver import Frame
from vla_rl_robot.settings import CameraConfig

# A pixel's bytes, and which of them are red, green and blue, by the encoding's name in sensor_msgs.
_RAW = {
    "rgb8": (3, (0, 1, 2)),
    "bgr8": (3, (2, 1, 0)),
    "rgba8": (4, (0, 1, 2)),
    "bgra8": (4, (2, 1, 0)),
    "8UC3": (3, (2, 1, 0)),
    "mono8": (1, (0, 0, 0)),
}
_MAX_PIXELS = 4096 * 4096

Taps = tuple[np.ndarray, np.ndarray]
"""`first` and `weights`, along one axis: pixel `i` is the sum of `weights[i, k]` times given pixel `first[i] + k`."""


def frame_to_image(frame: Frame, camera: CameraConfig, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 `[*size, 3]`: the camera's crop of the frame, cut or padded so that nothing is stretched."""
    try:
        frame = _decode(frame, camera.source)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"A frame of {camera.source} cannot be decoded ({error}). Check that camera.") from error
    left, top, right, bottom = camera.crop or (0, 0, frame.width, frame.height)
    if right > frame.width or bottom > frame.height:
        raise InputError(
            f"{camera.source} gives {frame.width}×{frame.height} pixels, and its crop reaches to {right}×{bottom}. "
            "Correct `crop` in robot.cameras: it is [left,top,right,bottom]."
        )
    given = bottom - top, right - left
    if camera.fit == "pad":
        # Rounded as in openpi's `resize_with_pad`, which made the pictures that its checkpoints learnt from.
        ratio = max(given[0] / size[0], given[1] / size[1])
        height, width = (max(int(side / ratio), 1) for side in given)
        scales = given[0] / height, given[1] / width
    else:
        (height, width), scales = size, (min(given[0] / size[0], given[1] / size[1]),) * 2
    down = _filter_taps(frame.height, top, bottom, height, scales[0], camera.upside_down)
    across = _filter_taps(frame.width, left, right, width, scales[1], camera.upside_down != camera.mirrored)
    depth, order = _RAW[frame.encoding]
    order = order[::-1] if camera.swap_red_blue else order
    pixels = _resample(np.frombuffer(frame.data, np.uint8), frame.step, depth, order, down, across)
    if (height, width) == tuple(size):
        return pixels
    padded, above, beside = np.zeros((*size, 3), np.uint8), (size[0] - height) // 2, (size[1] - width) // 2
    padded[above : above + height, beside : beside + width] = pixels
    return padded


def _decode(frame: Frame, source: str) -> Frame:
    """Return the frame in one of the encodings of `_RAW`, after checking that all its rows are there."""
    if frame.encoding == "compressed":
        image = Image.open(io.BytesIO(frame.data), formats=("JPEG", "PNG"))
        _require_small(image.height, image.width, source)
        return Frame(frame.stamp, image.convert("RGB").tobytes(), "rgb8", image.height, image.width, 3 * image.width)
    if frame.encoding not in _RAW:
        raise InputError(
            f"{source} gives {frame.encoding!r} frames. Choose a source of {', '.join(_RAW)}, JPEG or PNG frames."
        )
    _require_small(frame.height, frame.width, source)
    if frame.step < frame.width * _RAW[frame.encoding][0] or len(frame.data) < frame.height * frame.step:
        raise ValueError(
            f"{len(frame.data)} bytes in rows of {frame.step} are too few for {frame.width}×{frame.height}"
        )
    return frame


def _require_small(height: int, width: int, source: str) -> None:
    if min(height, width) < 1 or height * width > _MAX_PIXELS:
        raise InputError(f"{source} gives {width}×{height} pixels, and the limit is 1 to 4096². Check its resolution.")


@lru_cache(64)
def _filter_taps(side: int, start: int, stop: int, wanted: int, scale: float, backwards: bool) -> Taps:
    """Return the triangle filter that makes `wanted` pixels, each `scale` times as wide, from `start:stop`.

    They are centred in that range. With `backwards`, pixels are counted and read from the far end of the `side`.
    """
    given, offset = stop - start, side - stop if backwards else start
    centres, reach = (given - 1) / 2 + scale * (np.arange(wanted) - (wanted - 1) / 2), max(scale, 1.0)
    centres, count = centres[::-1] if backwards else centres, min(int(np.ceil(2 * reach)), given)
    first = np.clip(np.floor(centres - reach) + 1, 0, given - count)
    weights = np.maximum(1 - np.abs(first[:, None] + np.arange(count) - centres[:, None]) / reach, 0)
    return offset + first.astype(np.int64), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@njit(cache=True, fastmath=True, nogil=True)
def _resample(
    data: np.ndarray, step: int, depth: int, order: tuple[int, int, int], down: Taps, across: Taps
) -> np.ndarray:
    """Filter the bytes `data` into uint8 `[H, W, 3]`, without checking bounds.

    Rows have `step` bytes and pixels `depth` bytes, of which those at `order` are red, green and blue.
    """
    (tops, row_weights), (lefts, column_weights) = down, across
    picture = np.empty((len(tops), len(lefts), 3), np.uint8)
    left, count = lefts.min(), column_weights.shape[1]
    line = np.empty((lefts.max() + count - left) * depth, np.float32)
    red, green, blue = line[order[0] :], line[order[1] :], line[order[2] :]
    for y in range(len(tops)):
        line[:] = 0.5  # so that truncation rounds
        for tap in range(row_weights.shape[1]):
            row, weight = data[(tops[y] + tap) * step + left * depth :], row_weights[y, tap]
            for index in range(len(line)):
                line[index] += weight * np.float32(row[index])
        for x in range(len(lefts)):
            r = g = b = np.float32(0)
            for tap in range(count):
                at = np.uint64((lefts[x] - left + tap) * depth)  # a signed index is tested for being negative
                weight = column_weights[x, tap]
                r, g, b = r + weight * red[at], g + weight * green[at], b + weight * blue[at]
            picture[y, x, 0], picture[y, x, 1], picture[y, x, 2] = r, g, b
    return picture
