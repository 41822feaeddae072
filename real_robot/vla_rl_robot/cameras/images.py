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
    """uint8 `[*size, 3]`: the largest part of that shape in the frame's middle, so that nothing is stretched."""
    try:
        frame = _raw(frame, camera.source)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"A frame of {camera.source} cannot be decoded ({error}). Check that camera.") from error
    (depth, order), scale = _RAW[frame.encoding], min(frame.height / size[0], frame.width / size[1])
    down = taps(frame.height, size[0], scale, camera.upside_down)
    across = taps(frame.width, size[1], scale, camera.upside_down != camera.mirrored)
    order = order[::-1] if camera.swap_red_blue else order
    return resample(np.frombuffer(frame.data, np.uint8), frame.step, depth, order, down, across)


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
