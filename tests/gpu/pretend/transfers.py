"""Copies between the host and the device, after ATen/native/cuda/Copy.cu."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import streams
from .counts import count
from .memory import Layout, is_pinned, spoil


@dataclass(eq=False)
class InFlight:
    """A non-blocking copy from or to pinned memory that the host has not yet waited for."""

    stream: streams.Stream
    tick: int
    pinned: Tensor
    values: Tensor  # what an upload read, or what a download will write
    upload: bool

    def finish(self) -> None:
        if not self.upload:
            self.pinned.copy_(self.values)
        elif not torch.equal(_bits(self.pinned), _bits(self.values)):
            raise streams.RaceError("The host wrote to pinned memory before it had waited for the upload from it.")


def begin(host: Tensor, upload: bool) -> None:
    """Check and count a copy from or to `host`, before it is made."""
    stream, pinned = streams.current_stream(), is_pinned(host)
    if stream.capture and not pinned:
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
            "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
        )
    if upload:
        count("pinned_uploads" if pinned else "pageable_uploads", uploaded_bytes=host.nbytes)
    else:
        count("downloads", downloaded_bytes=host.nbytes)
    if pinned:
        _finish_earlier(host, upload, stream)


def end(host: Tensor, upload: bool, non_blocking: bool) -> None:
    """Wait for the copy, or leave it in flight: a download's target then holds NaN until the host waits."""
    stream, pinned = streams.current_stream(), is_pinned(host)
    if not non_blocking or not (pinned or upload):
        stream.synchronize()
    elif pinned and not stream.capture:
        streams.in_flight.append(InFlight(stream, stream.tick, host, host.clone(), upload))
        if not upload:
            spoil(host)


def _finish_earlier(host: Tensor, upload: bool, stream: streams.Stream) -> None:
    """The device orders its own copies of the same pinned bytes, with no wait by the host."""
    storage = host.untyped_storage().data_ptr()
    for earlier in list(streams.in_flight):
        if (upload and earlier.upload) or earlier.pinned.untyped_storage().data_ptr() != storage:
            continue
        if _may_overlap(host, earlier.pinned):
            if not stream.follows(earlier.stream, earlier.tick):
                raise streams.RaceError(f"{stream} uses pinned memory without waiting for {earlier.stream}'s copy.")
            streams.in_flight.remove(earlier)
            earlier.finish()


def _may_overlap(one: Tensor, other: Tensor) -> bool:
    if one.is_contiguous() and other.is_contiguous():
        return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes
    return Layout.of(one).overlaps(Layout.of(other))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
