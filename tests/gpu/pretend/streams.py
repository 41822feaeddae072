"""Streams and events. Work runs at once, and vector clocks tell what CUDA would have guaranteed to be finished."""

import itertools
import threading
import time
import warnings
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from .counts import count

Clock = dict["Stream", int]  # how many pieces of work of each stream are known to be finished


class RaceError(RuntimeError):
    """CUDA would not raise here. It would sometimes give wrong numbers."""


class Transfer(Protocol):
    stream: "Stream"
    tick: int

    def finish(self) -> None: ...


class Capture:
    """The streams that a graph is recording. `graphs.Recording` adds what they launch."""

    active: "Capture | None" = None

    def __init__(self, stream: "Stream", error_mode: str) -> None:
        self.streams, self.error_mode = [stream], error_mode
        self.thread, self.failed = threading.get_ident(), False

    def fail(self, reason: str) -> None:
        self.failed = True
        raise torch.AcceleratorError(f"CUDA error: {reason}")


host_clock: Clock = {}
in_flight: list[Transfer] = []
lock = threading.RLock()  # one thread at a time drives the device
_streams: list["Stream"] = []
_local = threading.local()
_debug = SimpleNamespace(mode=0)


class Stream:
    _numbers = itertools.count()

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device, self.priority = torch.device("cuda", 0), priority
        self.stream_id = self.cuda_stream = next(self._numbers)
        self.clock: Clock = {self: 0}
        self.freed_under: Clock = {}  # other streams' work on memory that went back to this stream's allocator
        _streams.append(self)

    @property
    def tick(self) -> int:
        return self.clock[self]

    @property
    def capture(self) -> Capture | None:
        return Capture.active if Capture.active and self in Capture.active.streams else None

    def advance(self) -> None:
        self.clock[self] += 1

    def follows(self, other: "Stream", tick: int) -> bool:
        return self.clock.get(other, 0) >= tick or host_clock.get(other, 0) >= tick

    def check_reuse(self) -> None:
        freed, self.freed_under = self.freed_under, {}
        for other, tick in freed.items():
            if not self.capture and not self.follows(other, tick):
                raise RaceError(f"{self} may reuse the memory of a tensor that {other} still uses: see record_stream.")

    def wait_event(self, event: "Event") -> None:
        if event.capture and event.capture is Capture.active and not self.capture:
            event.capture.streams.append(self)
        elif self.capture and event.clock and event.capture is not self.capture:
            self.capture.fail("dependency created on uncaptured work in another stream")
        _merge(self.clock, event.clock)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        count("waits")
        if get_sync_debug_mode():
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        self.query()

    def query(self) -> bool:
        _observe(self.clock, self.capture)
        return True

    def __enter__(self) -> "Stream":
        self._outer = current_stream()
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer)

    def __repr__(self) -> str:
        return f"stream {self.stream_id}" if self.stream_id else "the default stream"


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self.enable_timing, self.time = enable_timing, 0.0
        self.clock: Clock = {}
        self.capture: Capture | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self.clock, self.capture, self.time = dict(stream.clock), stream.capture, time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        count("waits")
        self.query()

    def query(self) -> bool:
        _observe(self.clock, self.capture)
        return True

    def elapsed_time(self, end: "Event") -> float:
        if not (self.enable_timing and end.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return 1000 * (end.time - self.time)


DEFAULT = Stream()


def current_stream(device: Any = None) -> Stream:
    return getattr(_local, "stream", DEFAULT)


def set_stream(stream: Stream) -> None:
    _local.stream = stream


def synchronize(device: Any = None) -> None:
    count("waits")
    _observe({stream: stream.tick for stream in _streams}, Capture.active)


def get_sync_debug_mode() -> int:
    return _debug.mode


def set_sync_debug_mode(mode: int | str) -> None:
    _debug.mode = {0: 0, "default": 0, 1: 1, "warn": 1}[mode]


def _observe(clock: Clock, captured: Capture | None) -> None:
    """The host learns that `clock`'s work is finished. A capture forbids that as `cudaStreamCaptureMode` says."""
    with lock:
        if capture := Capture.active:
            own_thread = capture.thread == threading.get_ident()
            if captured or capture.error_mode == "global" or (capture.error_mode == "thread_local" and own_thread):
                capture.fail("operation not permitted when stream is capturing")
        _merge(host_clock, clock)
        finished = [each for each in in_flight if each.tick <= host_clock.get(each.stream, 0)]
        in_flight[:] = [each for each in in_flight if each.tick > host_clock.get(each.stream, 0)]
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            for transfer in finished:
                transfer.finish()


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in list(other.items()):
        clock[stream] = max(tick, clock.get(stream, 0))
