"""Rows of a batch in pinned host memory, which travel to and from the GPU while it computes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vla_rl.policy import Batch

# PyTorch rounds each pinned allocation up to a power of two, so one large buffer could take twice its size.
_SLAB_BYTES = 2**28


class PinnedRows:
    """Room for `rows` samples such as those of `like`. A row is one run of bytes, and so one copy."""

    def __init__(self, like: Batch, rows: int, device: torch.device) -> None:
        self._like, self._device = like.allocate(0), device
        self._widths = [tensor.shape[1:].numel() * tensor.element_size() for tensor in like.tensors()]
        self._width = sum(self._widths)
        self._rows, self._per_slab = rows, max(_SLAB_BYTES // self._width, 1)
        self._slabs: dict[int, Tensor] = {}  # made as they are needed, since pinning takes time
        self._stream = torch.cuda.Stream(device)

    def write(self, places: Sequence[int], batch: Batch) -> None:
        columns = zip(batch.tensors(), self._widths, strict=True)
        packed = torch.cat([_as_bytes(tensor).view(len(places), width) for tensor, width in columns], dim=1)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for place, row in zip(places, packed, strict=True):
                self._row(place).copy_(row, non_blocking=True)
        packed.record_stream(self._stream)

    def fetch(self, places: Sequence[int]) -> Callable[[], Batch]:
        """Begin to upload these rows. Returns what gives them on the device; the host waits for neither."""
        with torch.cuda.stream(self._stream):
            packed = torch.empty(len(places), self._width, dtype=torch.uint8, device=self._device)
            for place, row in zip(places, packed, strict=True):
                row.copy_(self._row(place), non_blocking=True)
            arrived = self._stream.record_event()

        def unpack() -> Batch:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(arrived)
            packed.record_stream(stream)
            # The copy aligns each column for its dtype.
            columns = (each.clone(memory_format=torch.contiguous_format) for each in packed.split(self._widths, dim=1))
            return self._like.map(
                lambda like: next(columns).view(-1).view(like.dtype).view(len(places), *like.shape[1:])
            )

        return unpack

    def _row(self, place: int) -> Tensor:
        slab, row = divmod(place, self._per_slab)
        if slab not in self._slabs:
            rows = min(self._per_slab, self._rows - slab * self._per_slab)
            self._slabs[slab] = torch.empty(rows, self._width, dtype=torch.uint8, pin_memory=True)
        return self._slabs[slab][row]


def _as_bytes(tensor: Tensor) -> Tensor:
    """Through a copy, since a single number counts as contiguous at any stride, and `view` needs a stride of 1."""
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
