"""Choosing which episodes get a video, and writing it as H.264, which every browser plays."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from vla_rl.contracts import Episode, Video
from vla_rl.rollout.play import Outcome
from vla_rl.storage import replacing

_HOLD_S = 1.0  # the last frame stays, so that a looping video shows how it ended


def first_episodes(plan: Sequence[Episode], count: int) -> set[Episode]:
    """Return the `count` episodes of lowest index, which are filmed before their outcomes are known."""
    return set(sorted(plan, key=lambda episode: episode.index)[:count])


def choose_videos(outcomes: Sequence[Outcome], count: int) -> list[Outcome]:
    """Return the `count` successes and failures of lowest index: equally many, as far as there are enough of both."""
    ordered = list(enumerate(sorted(outcomes, key=lambda outcome: outcome.episode.index)))
    kinds = ([pair for pair in ordered if pair[1].success == success] for success in (True, False))
    ranked = [((rank, place), outcome) for kind in kinds for rank, (place, outcome) in enumerate(kind)]
    return [outcome for _, outcome in sorted(ranked, key=lambda pair: pair[0])[:count]]


def write_video(path: Path, video: Video) -> None:
    import av  # a run without videos needs none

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
