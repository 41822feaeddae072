"""The MP4 files under `videos/`: pairing frames with rows, decoding them after one seek, and writing them.

PyAV is imported where it is used, so that a job without videos runs without it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.data.demonstration import UnusableData, corrupt
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import Clip, EpisodeEntry

# LeRobot's loader seeks to single frames, so it wants a key frame at every other one.
_H264 = {"crf": "18", "g": "2", "preset": "veryfast", "threads": "1"}
_NEAR = 0.25  # of a frame: how far it may be from its row's timestamp
_REPAIR_ADVICE = "Correct the dataset's index, or encode its videos again."
_RATE_FRAMES = 100  # how many frames a video's rate is measured from
_REORDERED = 16  # H.264 stores a frame at most so many places from where it is shown


@dataclass(frozen=True)
class VideoIndex:
    """The times of a video's frames, in the order in which they are shown."""

    path: Path
    stamps: np.ndarray  # in the stream's own unit
    seconds: np.ndarray
    size: tuple[int, int]


@dataclass(frozen=True)
class Pairing:
    """The frame of each of an episode's rows."""

    video: VideoIndex
    frames: np.ndarray  # indices into `video`
    notes: tuple[str, ...] = ()


class CameraVideos:
    """The videos of the camera `key`, which several episodes may share."""

    def __init__(self, files: DatasetFiles, key: str, episodes: Sequence[EpisodeEntry], fps: float) -> None:
        self._files, self._key, self._step = files, key, 1 / fps
        self._index, self._parts = cache(_read_index), cache(self._split_by_episode)
        self._sharing: dict[str, list[tuple[Clip, EpisodeEntry]]] = defaultdict(list)
        for each in episodes:
            if (clip := each.clips.get(key)) and each.length != 0:
                self._sharing[clip.file].append((clip, each))
        self._overlaps: dict[int, int] = {}
        for sharing in self._sharing.values():
            sharing.sort(key=lambda pair: pair[0].start)
            for (clip, earlier), (following, later) in pairwise(sharing):
                end = min(clip.end, clip.start + (earlier.length or np.inf) * self._step)
                if following.start < max(end, clip.start + self._step) - self._step / 2:
                    self._overlaps |= {earlier.index: later.index, later.index: earlier.index}

    def index(self, listed: EpisodeEntry, name: str) -> VideoIndex:
        if (clip := listed.clips.get(self._key)) is None:
            raise corrupt(name, f"meta/ names no video of {self._key} for it")
        if not (path := self._files.fetch(clip.file)).exists():
            raise UnusableData(
                f"{name} lacks its video {path}", "Download it, or leave that camera out of the conventions."
            )
        try:
            return self._index(path)
        except ValueError as error:
            raise corrupt(name, f"{path} cannot be decoded ({error})") from error

    def pair(self, listed: EpisodeEntry, length: int, timestamps: np.ndarray | None, name: str) -> Pairing:
        """Pair an episode's `length` rows with frames: in order if there is one for each, and else by `timestamps`."""
        video, clip = self.index(listed, name), listed.clips[self._key]
        if (other := self._overlaps.get(listed.index)) is not None:
            raise UnusableData(
                f"{name} overlaps episode {other}: meta/ gives both the same seconds of {clip.file}", _REPAIR_ADVICE
            )
        if (parts := self._parts(clip.file)) is None:
            raise UnusableData(f"{name} shares {clip.file}, whose frames do not line up with meta/", _REPAIR_ADVICE)
        frames = parts[listed.index]
        wanted = None if timestamps is None else clip.start + timestamps
        if len(frames) != length:
            inside = frames[video.seconds[frames] < clip.end - self._frame_s(video) / 2]
            frames = inside if len(inside) == length else frames
        if len(frames) == length:
            agree = wanted is None or np.abs(video.seconds[frames] - wanted).max() < self._step / 2
            note = "the timestamps are not the video's. It has one frame for each row, so they are paired in order"
            return Pairing(video, frames, () if agree else (note,))
        if len(frames) < length:
            raise corrupt(name, f"its part of {video.path} has fewer frames than its {length} actions ({len(frames)})")
        if wanted is not None:
            shown = video.seconds[frames]
            nearest = frames[np.searchsorted((shown[:-1] + shown[1:]) / 2, wanted)]
            if (np.abs(video.seconds[nearest] - wanted) < _NEAR * self._frame_s(video)).all() and (
                np.diff(nearest) > 0
            ).all():
                return Pairing(video, nearest, ("the video has more frames than rows, so the timestamps pair them",))
        finding = f"{name} has {length} rows and {len(frames)} frames in {clip.file}, and no timestamps that pair them"
        raise UnusableData(finding, _REPAIR_ADVICE)

    def _split_by_episode(self, file: str) -> dict[int, np.ndarray] | None:
        """Return the frames that may be each episode's, or None if a shared video does not line up with `meta/`.

        `meta/` may end a span at its last frame or after it, so each part reaches as far as either would.
        """
        video, sharing = self._index(self._files.fetch(file)), self._sharing[file]
        seconds, half = video.seconds, self._frame_s(video) / 2
        starts, ends = np.array([(clip.start, clip.end) for clip, _ in sharing]).T
        lengths, overhang = [each.length or 0 for _, each in sharing], ends[-1] - seconds[-1] - 2 * half
        firsts = np.searchsorted(seconds, starts - half)
        on_frames = (np.abs(seconds.take(firsts, mode="clip") - starts) < half / 2).all()
        exact = len(sharing) > 1 and on_frames and firsts[0] == 0 and (abs(overhang) < 3 * half or overhang == np.inf)
        ordered = all(each.index not in self._overlaps for _, each in sharing)
        if sum(lengths) == len(seconds) and ordered and not exact:
            # The spans may have been measured by a clock, or count from another file's start.
            parts = np.split(np.arange(len(seconds)), np.cumsum(lengths)[:-1])
        else:
            stops = np.minimum(np.searchsorted(seconds, ends + half), [*firsts[1:], len(seconds)])
            parts = list(map(np.arange, firsts, stops))
            # A few frames too few or too many may be anywhere. Many more are an episode that is not listed.
            surplus = len(seconds) - firsts[-1] - lengths[-1]
            unexplained = overhang > half if surplus < 0 else overhang < -half and 0 < surplus < min(lengths) / 2
            if len(sharing) > 1 and (unexplained or not on_frames):
                return None
        return {each.index: part for (_, each), part in zip(sharing, parts, strict=True)}

    def _frame_s(self, video: VideoIndex) -> float:
        """Return the seconds that a frame lasts. A video may have another rate than its dataset."""
        return float(np.median(np.diff(video.seconds[:_RATE_FRAMES]))) if len(video.seconds) > 1 else self._step


def read_frames(pairing: Pairing, name: str, steps: range) -> Iterator[np.ndarray]:
    """Decode uint8 `[H, W, 3]` for each of `steps` of the episode `name`."""
    import av

    video, wanted = pairing.video, pairing.frames[steps.start : steps.stop]
    try:
        with av.open(str(video.path.absolute())) as container:
            frames = _decode_from(container, video.stamps, int(wanted[0]))
            for place in wanted:
                frame = next((each for each in frames if each.pts >= video.stamps[place]), None)
                if frame is None or frame.pts != video.stamps[place]:
                    raise corrupt(name, f"{video.path} has no frame at {video.seconds[place]:.3f} s")
                # FFmpeg's aligned buffers fragment the heap if they are kept.
                yield frame.to_ndarray(format="rgb24").copy()
    except (av.FFmpegError, IndexError) as error:
        raise corrupt(name, f"{video.path} cannot be decoded ({error})") from error


def _read_index(path: Path) -> VideoIndex:
    """Index a video from its packets, decoding only the last ones. Raises `ValueError` if it is damaged."""
    import av

    try:
        with av.open(str(path.absolute())) as container:
            stream, last = container.streams.video[0], None
            packets = [(each.pts, each.is_discard) for each in container.demux(stream) if each.size]
            stamps = np.sort([stamp for stamp, hidden in packets if stamp is not None and not hidden])
            if not len(stamps) or (len(packets) < stream.frames and len(packets) == len(stamps)):
                raise ValueError("it is cut short")
            for frame in _decode_from(container, stamps, len(stamps) - 1):
                last = frame
            if last is None or last.pts != stamps[-1]:
                raise ValueError("it is cut short")
            index = VideoIndex(path, stamps, stamps * float(stream.time_base or 0), (last.height, last.width))
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(str(error)) from error
    return index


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


def _decode_from(container: Any, stamps: np.ndarray, place: int) -> Iterator[Any]:
    """Seek, and return decoded frames that begin no later than frame number `place`."""
    stream = container.streams.video[0]
    if not stream.codec_context.is_open:
        stream.thread_count = 1  # a picture is too small to share out, and loaders run side by side
    # FFmpeg may land on a key frame that is stored before the wanted one, but shown after it.
    for target in (place, max(place - _REORDERED, 0)):
        container.seek(int(stamps[target]), stream=stream)
        frames = container.decode(stream)
        if (first := next(frames, None)) is not None and first.pts <= stamps[place]:
            return chain([first], frames)
    return iter(())
