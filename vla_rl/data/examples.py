"""Random batches of supervised examples, from demonstrations of any size within a memory budget.

FFmpeg, Pillow and NumPy release the interpreter's lock while they work, so threads fill the cores and pass no
picture between processes. The reader gets pictures and errors in the order of one thread, whatever the timing.
"""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, count, islice, tee
from threading import Event

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Camera, Observation, derive_seed
from vla_rl.contracts.observation import contiguous
from vla_rl.data.demonstration import Demonstration, Frames, UnusableData, flip_frames
from vla_rl.policy import Batch, Policy, concatenate

_SHORTEST_STRETCH = 16  # frames: opening a video and seeking in it costs as much as decoding several


_PYTHON_BYTES = 2048  # about what the objects around one observation's arrays take
_AHEAD = 1 / 8  # of the budget is for reading ahead. It ignores the number of threads, so the batches do too.
_LEAST_AHEAD = 32  # examples

OnDamage = Callable[[Demonstration, UnusableData], None]
"""Hears of an episode whose pictures cannot be read on, each time that is found. It raises to end the run."""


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
            earlier = each.earlier and _flipped(each.earlier, cameras)
            yield replace(each, cameras={role: queue.read for role, queue in queues.items()}, earlier=earlier)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _flipped(demonstration: Demonstration, cameras: Mapping[str, Camera]) -> Demonstration:
    def flipped(role: str) -> Frames:
        return lambda times: (flip_frames(frame, cameras[role]) for frame in demonstration.cameras[role](times))

    return replace(demonstration, cameras={role: flipped(role) for role in cameras})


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
                done.append(self._kept(contiguous(flip_frames(frame, self._camera))))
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


@dataclass(frozen=True)
class Examples:
    """A batch. It is encoded a few rows at a time, so that a GPU holds no more than it trains on."""

    encoded: Callable[[slice], Batch]  # on the host if they were kept, and else where `encode` leaves them
    actions: Tensor  # [N, H, D], in the environment's units, from `policy.lead` actions before the observation
    demonstrated: Tensor  # [N, H]: false beyond the episode's ends, where the nearest action is repeated
    numbers: Tensor  # [N]: each example's place among the actions of all demonstrations


@dataclass(frozen=True)
class _Kept(Batch):
    """`Examples`, all encoded."""

    encoded: Batch
    actions: Tensor
    demonstrated: Tensor
    numbers: Tensor


@dataclass(frozen=True)
class _Moment:
    """An example before it is encoded."""

    observation: Observation  # with frames that are already turned as the policy turns them
    demonstration: Demonstration
    time: int
    number: int  # its place among all examples


class Supply(ABC):
    """`how` tells people where the examples come from."""

    how: str
    streams = False  # whether a draw depends on the earlier ones

    @abstractmethod
    def draw(self, size: int, generator: torch.Generator) -> Examples:
        """Return `size` random examples."""

    @abstractmethod
    def first(self) -> Examples:
        """Return any one example, without changing later draws."""


class Encoded(Supply):
    """Every example, encoded once and kept on the host."""

    how = "encoded once and kept in memory"

    def __init__(self, kept: _Kept) -> None:
        self._kept = kept

    def draw(self, size: int, generator: torch.Generator) -> Examples:
        return self._examples(torch.randint(len(self._kept), (size,), generator=generator))

    def first(self) -> Examples:
        return self._examples(slice(1))

    def _examples(self, places: Tensor | slice) -> Examples:
        drawn = self._kept[places]
        return Examples(lambda rows: drawn.encoded[rows], drawn.actions, drawn.demonstrated, drawn.numbers)


class Shuffled(Supply):
    """A buffer of pictures, encoded as they are drawn. If there is a `stream`, it refills each drawn place."""

    def __init__(self, policy: Policy, buffer: list[_Moment], stream: Iterator[_Moment] | None, at_once: int) -> None:
        self._policy, self._buffer, self._stream, self._at_once = policy, buffer, stream, at_once
        self.streams = stream is not None
        episodes = len({moment.demonstration.name for moment in buffer})
        streamed = f"streamed through a shuffle buffer of {len(buffer)}, which is about {episodes} episodes"
        self.how = streamed if stream else "encoded as they are drawn"

    def draw(self, size: int, generator: torch.Generator) -> Examples:
        places = torch.randint(len(self._buffer), (size,), generator=generator).tolist()
        return self._examples([self._take(place) for place in places])

    def first(self) -> Examples:
        return self._examples(self._buffer[:1])

    def _examples(self, moments: list[_Moment]) -> Examples:
        def encoded(rows: slice) -> Batch:
            parts = [_encode(self._policy, group) for group in _groups(moments[rows], self._at_once)]
            return parts[0] if len(parts) == 1 else concatenate(parts)

        return Examples(encoded, *_targets(self._policy, moments))

    def _take(self, place: int) -> _Moment:
        moment = self._buffer[place]
        if self._stream is not None:
            self._buffer[place] = next(self._stream)
        return moment


def _refuse(demonstration: Demonstration, error: UnusableData) -> None:
    raise error


@contextmanager
def supply_examples(
    policy: Policy,
    demonstrations: Sequence[Demonstration],
    budget: int,
    draws: int,
    at_once: int,
    seed: int,
    threads: int,
    on_damage: OnDamage = _refuse,
) -> Iterator[Supply]:
    """One example per demonstrated action, of which `draws` will be needed. Keeps at most `budget` bytes.

    So many `threads` decode the pictures. They change no example, and end with the context.
    """
    firsts = dict(zip(map(id, demonstrations), accumulate(map(len, demonstrations), initial=0), strict=False))
    sample = next(_moments(demonstrations, firsts, lambda rest: (each for each in rest), policy.history, on_damage))
    total, first = sum(map(len, demonstrations)), sample.observation
    with torch.no_grad():
        probe = _Kept(policy.encode(first), *_targets(policy, [sample]))
    size = first.nbytes + _PYTHON_BYTES * policy.history
    room, spare = max(budget // size, 1), budget - total * probe.nbytes
    ahead = min(max(int(_AHEAD * room), _LEAST_AHEAD), room // 2)

    with ExitStack() as stack:

        def moments(episodes: Iterable[Demonstration], ahead: int) -> Iterator[_Moment]:
            cameras = {role: _camera(policy, role) for role in first.images}
            load = partial(read_ahead, cameras=cameras, ahead=max(ahead, 1), threads=threads)
            return stack.enter_context(closing(_moments(episodes, firsts, load, policy.history, on_damage)))

        if spare >= 0 and total <= draws:
            rest = islice(moments(demonstrations, min(ahead, max(spare // size, _LEAST_AHEAD))), 1, None)
            parts = (_Kept(_encode(policy, group), *_targets(policy, group)) for group in _groups(rest, at_once))
            yield Encoded(_join(probe, parts, total))
        elif total <= room:
            yield Shuffled(policy, list(moments(demonstrations, total)), None, at_once)
        else:
            stream = moments(_epochs(demonstrations, seed), ahead)
            yield Shuffled(policy, list(islice(stream, room - ahead)), stream, at_once)


def _epochs(demonstrations: Sequence[Demonstration], seed: int) -> Iterator[Demonstration]:
    for epoch in count():
        for number in np.random.default_rng(derive_seed("epoch", seed, epoch)).permutation(len(demonstrations)):
            yield demonstrations[number]


def _moments(
    demonstrations: Iterable[Demonstration],
    firsts: Mapping[int, int],
    load: Callable[[Iterable[Demonstration]], Generator[Demonstration, None, None]],
    history: int,
    on_damage: OnDamage,
) -> Generator[_Moment, None, None]:
    """Yield every example. `firsts` gives the number of each demonstration's first, by the demonstration's `id`.

    An episode ends at a damaged picture. `load` cannot skip the rest of it, and starts again at the next.
    """
    rest = iter(demonstrations)
    while True:
        rest, ahead = tee(rest)
        with closing(load(ahead)) as loaded:
            for each, stored in zip(loaded, rest, strict=True):
                try:
                    for time, observation in enumerate(each.with_history(history)):
                        yield _Moment(observation, stored, time, firsts[id(stored)] + time)
                except UnusableData as error:
                    on_damage(stored, error)
                    break
            else:
                return


def _groups(moments: Iterable[_Moment], size: int) -> Iterator[list[_Moment]]:
    waiting = iter(moments)
    while group := list(islice(waiting, size)):
        yield group


def _camera(policy: Policy, role: str) -> Camera:
    return policy.conventions.cameras.get(role, Camera(role))


@torch.no_grad()
def _encode(policy: Policy, moments: Sequence[_Moment]) -> Batch:
    def upright(observation: Observation) -> Observation:
        """Reversed views, which the policy's own flips undo without moving a pixel."""
        images = {role: flip_frames(frames, _camera(policy, role)) for role, frames in observation.images.items()}
        return replace(observation, images=images, earlier=tuple(map(upright, observation.earlier)))

    return policy.encode(upright(Observation.concat([each.observation for each in moments])))


def _targets(policy: Policy, moments: Sequence[_Moment]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `actions`, `demonstrated` and `numbers` of `Examples`."""
    offsets = np.arange(policy.horizon) - policy.lead
    actions = [each.demonstration.actions.take(each.time + offsets, axis=0, mode="clip") for each in moments]
    times = np.array([[each.time] for each in moments]) + offsets
    inside = (times >= 0) & (times < np.array([[len(each.demonstration)] for each in moments]))
    return (
        torch.from_numpy(np.stack(actions)),
        torch.from_numpy(inside),
        torch.tensor([each.number for each in moments]),
    )


def _join(first: _Kept, rest: Iterable[_Kept], total: int) -> _Kept:
    joined, filled = first.allocate(total), 0
    for part in chain([first], rest):
        joined[filled : filled + len(part)] = part
        filled += len(part)
    return joined if filled == total else joined[:filled]
