"""The MP4 files under `videos/`. Consecutive frames are decoded in one pass, after one seek.

PyAV is imported where it is used, so that a job without videos runs without it.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.data.demonstration import corrupt

# LeRobot's loader seeks to single frames, so it wants a key frame at every other one.
_H264 = {"crf": "18", "g": "2", "preset": "veryfast", "threads": "1"}


def read_frames(path: Path, times: np.ndarray, fps: float, name: str, steps: range) -> Iterator[np.ndarray]:
    """The frames shown at these `steps` of the rising `times`, each within half a frame."""
    import av

    times, slack = times[steps.start : steps.stop], 0.5 / fps
    # An episode starts at a key frame. Within one, seek early enough to find the frame that reading on would find.
    start = times[0] - slack if steps.start else times[0] + slack
    try:
        with av.open(str(path.absolute())) as container:
            frames = _decode_from(container, start)
            frame = next(frames, None)
            for time in times:
                while frame is not None and frame.time < time - slack:
                    frame = next(frames, None)
                if frame is None or frame.time > time + slack:
                    raise corrupt(name, f"{path} has no frame at {time:.3f} s")
                # FFmpeg's aligned buffers fragment the heap if they are kept.
                yield frame.to_ndarray(format="rgb24").copy()
    except (av.FFmpegError, IndexError) as error:
        raise corrupt(name, f"{path} cannot be decoded ({error})") from error


def last_frame(path: Path) -> float:
    """The time of the last frame that decodes, or a `ValueError`. A truncated file's header claims more."""
    import av

    found = None
    try:
        with av.open(str(path.absolute())) as container:
            for frame in _decode_from(container, (container.duration or 0) / av.time_base):
                found = frame.time
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(str(error)) from error
    if found is None:
        raise ValueError("it is cut short")
    return found


def write_frames(path: Path, frames: np.ndarray, fps: float) -> None:
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001), options=_H264)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixel_format(stream.height, stream.width)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def pixel_format(height: int, width: int) -> str:
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def _decode_from(container: Any, time: float) -> Iterator[Any]:
    """Frames from the last key frame that is not after `time`."""
    stream = container.streams.video[0]
    stream.thread_count = 1  # a picture is too small to share out, and loaders run side by side
    container.seek(int(time / stream.time_base), stream=stream)
    return container.decode(stream)
