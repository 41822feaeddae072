"""A camera's frame as the upright, unmirrored RGB that a policy is promised."""

import io

import numpy as np
from PIL import Image

from vla_rl.contracts import InputError
from vla_rl_robot.cameras.config import CameraConfig
from vla_rl_robot.cameras.resampling import resample, taps
from vla_rl_robot.driver import Frame

# A pixel's bytes, and which of them are red, green and blue, by the encoding's name in sensor_msgs.
_RAW = {
    "rgb8": (3, (0, 1, 2)),
    "bgr8": (3, (2, 1, 0)),
    "rgba8": (4, (0, 1, 2)),
    "bgra8": (4, (2, 1, 0)),
    "8UC3": (3, (2, 1, 0)),
    "mono8": (1, (0, 0, 0)),
}
_MOST_PIXELS = 4096 * 4096


def picture(frame: Frame, camera: CameraConfig, size: tuple[int, int]) -> np.ndarray:
    """uint8 `[*size, 3]`: the camera's crop of the frame, cut or padded to that shape so that nothing is stretched."""
    try:
        frame = _raw(frame, camera.source)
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
    down = taps(frame.height, top, bottom, height, scales[0], camera.upside_down)
    across = taps(frame.width, left, right, width, scales[1], camera.upside_down != camera.mirrored)
    depth, order = _RAW[frame.encoding]
    order = order[::-1] if camera.swap_red_blue else order
    pixels = resample(np.frombuffer(frame.data, np.uint8), frame.step, depth, order, down, across)
    if (height, width) == tuple(size):
        return pixels
    padded, above, beside = np.zeros((*size, 3), np.uint8), (size[0] - height) // 2, (size[1] - width) // 2
    padded[above : above + height, beside : beside + width] = pixels
    return padded


def _raw(frame: Frame, source: str) -> Frame:
    """In one of the encodings of `_RAW`, with all of its rows."""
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
    if min(height, width) < 1 or height * width > _MOST_PIXELS:
        raise InputError(f"{source} gives {width}×{height} pixels, and the limit is 1 to 4096². Check its resolution.")
