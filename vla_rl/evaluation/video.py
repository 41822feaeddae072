"""Episodes as H.264, which every browser plays."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from vla_rl.contracts import Video
from vla_rl.storage import replacing

_HOLD_S = 1.0  # the last frame stays, so that a looping video shows how it ended


def write_video(path: Path, video: Video) -> None:
    frames = video.frames[:, : video.frames.shape[1] // 2 * 2, : video.frames.shape[2] // 2 * 2]  # 4:2:0 is even
    held = [*frames, *[frames[-1]] * round(_HOLD_S * video.fps)]
    with replacing(path) as aside, av.open(str(aside.absolute()), "w", format="mp4") as container:
        rate = Fraction(video.fps).limit_denominator(100)
        stream = container.add_stream("h264", rate=rate, options={"crf": "24", "preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in held:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
