"""Device memory and pinned memory. Both are ordinary host memory under another name."""

import itertools
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from . import streams

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
GIB = 2**30


@dataclass
class Usage:
    """Bytes of device memory."""

    total: int = 0
    allocated: int = 0
    peak: int = 0


usage = Usage()


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    size: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def on_host(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=CPU).set_(storage, self.offset, self.size, self.stride)

    def on_device(self, storage: UntypedStorage) -> Tensor:
        metadata = {"dtype": self.dtype, "storage_offset": self.offset, "size": self.size, "stride": self.stride}
        metadata |= {"nbytes": storage.nbytes(), "data_ptr": 0, "device": CUDA}
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)

    def overlaps(self, other: "Layout") -> bool:
        marks = torch.zeros(max(self._end(), other._end()), dtype=torch.bool)
        self._bytes(marks).fill_(True)
        return bool(other._bytes(marks).any())

    def _end(self) -> int:
        last = self.offset + sum(max(size - 1, 0) * step for size, step in zip(self.size, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize

    def _bytes(self, marks: Tensor) -> Tensor:
        width = self.dtype.itemsize
        return marks.as_strided((*self.size, width), (*(step * width for step in self.stride), 1), self.offset * width)


class Block:
    """One allocation on the device. It lives as long as the CUDA storage that carries it."""

    _numbers = itertools.count()

    def __init__(self, host: UntypedStorage) -> None:
        self.number, self.host, self.nbytes = next(self._numbers), host, 0
        self.stream = streams.current_stream()
        self.recorded: set[streams.Stream] = set()  # by `Tensor.record_stream`
        self.aliases: dict[Layout, Tensor] = {}
        self.last_use: dict[streams.Stream, int] = {}
        self.uses: dict[tuple[streams.Stream, Layout, bool], int] = {}
        if host.nbytes() > (free := usage.total - usage.allocated):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {host.nbytes() / GIB:.2f} GiB. GPU 0 has a total capacity of "
                f"{usage.total / GIB:.2f} GiB of which {free / GIB:.2f} GiB is free."
            )
        self.nbytes = host.nbytes()
        usage.allocated += self.nbytes
        usage.peak = max(usage.peak, usage.allocated)
        self.stream.check_reuse()

    def alias(self, layout: Layout) -> Tensor:
        """On the host. They are kept, since making one takes as long as a small kernel."""
        if (alias := self.aliases.get(layout)) is None:
            alias = self.aliases[layout] = layout.on_host(self.host)
        return alias

    def use(self, stream: streams.Stream, layout: Layout, writes: bool) -> None:
        """Note a use by `stream`'s latest work. Raise if another stream may be at the same bytes, and either writes."""
        shared = len(self.last_use) > (stream in self.last_use)
        if shared and not all(stream.follows(other, tick) for other, tick in self.last_use.items()):
            for (other, theirs, wrote), tick in self.uses.items():
                if (writes or wrote) and not stream.follows(other, tick) and layout.overlaps(theirs):
                    raise streams.RaceError(f"{stream} uses a tensor without waiting for {other}, which uses it too.")
        self.uses[stream, layout, writes] = self.last_use[stream] = stream.tick

    def __del__(self, usage: Usage = usage) -> None:  # the default outlives the module's globals
        usage.allocated -= self.nbytes
        for other, tick in self.last_use.items():
            if other is not self.stream and other not in self.recorded:
                self.stream.freed_under[other] = max(tick, self.stream.freed_under.get(other, 0))


def allocate(host: UntypedStorage) -> UntypedStorage:
    """A CUDA storage over `host`."""
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
    storage.block = Block(host)  # a storage keeps its Python object for as long as it lives
    return storage


def block_of(tensor: Tensor) -> Block:
    storage = tensor.untyped_storage()
    if not hasattr(storage, "block"):  # an empty one, made by PyTorch itself
        storage.block = Block(UntypedStorage(0))
    return storage.block


def spoil(tensor: Tensor) -> None:
    """Set every bit, which gives NaN in each floating type and -1 in each signed one."""
    tensor.copy_(torch.full((tensor.itemsize,), 255, dtype=torch.uint8).view(tensor.dtype)[0])


_pinned: dict[int, int] = {}  # first address -> last address + 1


def pin(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    _pinned[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
    weakref.finalize(storage, _pinned.pop, storage.data_ptr(), None)
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    """By address, as in CUDA, so that it holds for a tensor made from a pinned tensor's NumPy array."""
    address = tensor.untyped_storage().data_ptr()
    return address in _pinned or any(start <= address < end for start, end in _pinned.copy().items())
