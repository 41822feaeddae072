"""Decoding demonstrations' pictures on other threads, ahead of the one that reads them.

FFmpeg, Pillow and NumPy release the interpreter's lock while they work, so threads fill the cores and pass no
picture between processes. The reader gets pictures and errors in the order of one thread, whatever the timing.
"""

import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import tee
from threading import Event

import numpy as np

from vla_rl.contracts import Camera
from vla_rl.contracts.arrays import contiguous
from vla_rl.data.demonstration import Demonstration, Frames
from vla_rl.data.stored import turned

_SHORTEST_STRETCH = 16  # frames: opening a video and seeking in it costs as much as decoding several


def read_ahead(
    demonstrations: Iterable[Demonstration], cameras: Mapping[str, Camera], ahead: int, threads: int
) -> Generator[Demonstration, None, None]:
    """The same demonstrations, each of which must be read once, to its last action, before the next.

    `cameras` has all their roles, and says how each is to be flipped. At most `ahead` > 0 frames of a camera are
    decoded and not yet read. Closing the generator ends the threads.
    """
    length = min(max(ahead // (threads + 1), _SHORTEST_STRETCH), max(ahead // 2, 1))
    pool, stop = ThreadPoolExecutor(threads, "loader"), Event()
    in_order, *copies = tee(demonstrations, 1 + len(cameras))
    try:
        queues = {
            role: _Queue(_stretches(copy, role, length), camera, ahead - length, pool, stop)
            for (role, camera), copy in zip(cameras.items(), copies, strict=True)
        }
        for each in in_order:
            yield replace(each, cameras={role: queue.read for role, queue in queues.items()})
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _stretches(demonstrations: Iterable[Demonstration], role: str, length: int) -> Iterator[tuple[Frames, range]]:
    """Episodes in parts of at most `length` frames, so that several threads can share a long one."""
    for each in demonstrations:
        for start in range(0, len(each), length):
            yield each.cameras[role], range(start, min(start + length, len(each)))


@dataclass(frozen=True)
class _Decoded:
    """A stretch, as far as it could be decoded."""

    frames: deque[np.ndarray]
    error: Exception | None = None


class _Queue:
    """One camera's stretches. The next is started whenever no more than `low` frames are on their way or unread."""

    def __init__(
        self, stretches: Iterator[tuple[Frames, range]], camera: Camera, low: int, pool: ThreadPoolExecutor, stop: Event
    ) -> None:
        self._stretches, self._camera, self._low = stretches, camera, low
        self._pool, self._stop = pool, stop
        self._started: deque[tuple[range, Future[_Decoded]]] = deque()
        self._unread = 0
        self._unused: deque[np.ndarray] = deque()

    def read(self, times: range) -> Iterator[np.ndarray]:
        """The `Frames` of the next episode."""
        stretch = range(0)
        while stretch.stop < times.stop:
            self._top_up()
            stretch, future = self._started.popleft()
            decoded = future.result()
            for _ in stretch:
                if not decoded.frames:
                    if decoded.error:
                        raise decoded.error
                    return
                self._unread -= 1
                self._top_up()
                yield decoded.frames.popleft()

    def _top_up(self) -> None:
        while self._unread <= self._low and (found := next(self._stretches, None)):
            frames, times = found
            self._started.append((times, self._pool.submit(self._decode, frames, times)))
            self._unread += len(times)

    def _decode(self, frames: Frames, times: range) -> _Decoded:
        done: deque[np.ndarray] = deque()
        try:
            for frame in frames(times):
                if self._stop.is_set():
                    break
                done.append(self._kept(contiguous(turned(frame, self._camera))))
        except Exception as error:  # raised when its frame is reached, so that reading ahead cannot end a run
            return _Decoded(done, error)
        return _Decoded(done)

    def _kept(self, frame: np.ndarray) -> np.ndarray:
        """A copy in the memory of a frame that nobody holds any more.

        Frames die in random order. Left to `malloc`, the holes that they leave double the memory that they take.
        """
        try:
            memory = self._unused.pop()
        except IndexError:
            memory = np.empty(frame.shape, frame.dtype)
        kept = np.asarray(memory.data)  # through a memoryview, so that views of `kept` hold it and not just `memory`
        weakref.finalize(kept, self._unused.append, memory)
        kept[...] = frame
        return kept
