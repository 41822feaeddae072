"""Keeping a rollout's contexts, the results of `Policy.encode`, within a memory budget."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, Policy, concatenate, upload

# PyTorch rounds each pinned allocation up to a power of two, so one large buffer could take twice its size.
_SLAB_BYTES = 2**28


class ObservationStore:
    """Observations by row number, in arrays that are allocated once.

    Thousands of small copies, made between a model's large temporaries, would keep the heap from reusing those.
    """

    def __init__(self, like: Observation, rows: int) -> None:
        self._images, self._state = (
            {name: np.empty((rows, *array.shape[1:]), array.dtype) for name, array in part.items()}
            for part in (like.images, like.state)
        )
        self._instructions = [""] * rows
        self._earlier = [ObservationStore(moment, rows) for moment in like.earlier]

    def __setitem__(self, rows: list[int], observation: Observation) -> None:
        for ours, theirs in ((self._images, observation.images), (self._state, observation.state)):
            for name, array in ours.items():
                array[rows] = theirs[name]
        for row, text in zip(rows, observation.instructions, strict=True):
            self._instructions[row] = text
        for store, moment in zip(self._earlier, observation.earlier, strict=True):
            store[rows] = moment

    def __getitem__(self, rows: list[int]) -> Observation:
        return Observation(
            {role: frames[rows] for role, frames in self._images.items()},
            {name: values[rows] for name, values in self._state.items()},
            tuple(self._instructions[row] for row in rows),
            tuple(store[rows] for store in self._earlier),
        )


class PinnedRows:
    """Pinned host memory for `rows` samples like those of `like`. They travel to and from the GPU while it computes.

    A row is one run of bytes, and so one copy.
    """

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


@dataclass(frozen=True)
class Capacity:
    """How many contexts may be kept at once."""

    device: int
    host: int

    @property
    def total(self) -> int:
        return self.device + self.host


class ContextCache:
    """Contexts by row number. They fill the policy's device first, then pinned host memory.

    If there may be more `rows` than room, each row's observation is kept too, and is encoded again when it is needed.
    """

    def __init__(self, policy: Policy, rows: int, capacity: Capacity | None = None) -> None:
        capacity = capacity or Capacity(0, rows)
        self._policy, self._device, self._rows = policy, policy.device, rows
        self._size = min(capacity.total, rows)
        self._on_device = min(capacity.device, rows) if self._device.type == "cuda" else self._size
        self._observations: ObservationStore | None = None
        self._slots: dict[int, int] = {}
        self._free = list(range(self._size))  # a heap: the lowest slots are on the device
        self._near: Batch | None = None
        self._far: PinnedRows | None = None
        self._encode_batch = 1
        self._announced: deque[Tensor] = deque()
        self._coming: Callable[[], Batch] | None = None  # the pinned rows of the first that is announced

    @property
    def needs_observations(self) -> bool:
        return self._size < self._rows

    def put(self, rows: list[int], encoded: Batch, observation: Observation | None) -> None:
        self._encode_batch = max(self._encode_batch, len(rows))  # this many are known to fit in one pass
        if self.needs_observations:
            assert observation is not None
            observation = observation.on_host()
            self._observations = self._observations or ObservationStore(observation, self._rows)
            self._observations[rows] = observation
        kept = min(len(rows), len(self._free))
        self._write(rows[:kept], encoded[:kept])

    def forget(self, rows: Iterable[int]) -> None:
        for row in rows:
            if row in self._slots:
                heapq.heappush(self._free, self._slots.pop(row))
        self.announce(())

    def clear(self) -> None:
        self.forget(list(self._slots))

    def announce(self, batches: Iterable[Tensor]) -> None:
        """Name the rows that `get` will be asked for next. Each is uploaded while the one before is in use."""
        self._announced, self._coming = deque(batch for batch in batches if len(batch)), None

    def get(self, rows: Tensor) -> Batch:
        """Return the contexts of `rows` on the policy's device. Those that are not kept are encoded again."""
        fetched = None
        if self._announced and torch.equal(self._announced[0], rows):
            self._announced.popleft()
            fetched, self._coming = self._coming, None
        fetched = fetched or self._fetch(rows)
        if self._announced and self._coming is None:
            self._coming = self._fetch(self._announced[0])

        slots = self._slots_of(rows)
        missing, far = slots < 0, slots >= self._on_device
        parts = []
        if (near := ~(missing | far)).any():
            assert self._near is not None
            parts.append(self._near[upload(slots[near], self._device)])
        if fetched is not None:
            parts.append(fetched())
        parts += [encoded for _, encoded in self._encode(rows[missing].tolist())]
        if len(parts) == 1:
            return parts[0]
        places = torch.where(missing, 2, far.long()).argsort(stable=True).argsort()
        return concatenate(parts)[upload(places, self._device)]

    def fill(self, rows: Tensor) -> float:
        """Keep as many of `rows` as fit, in place of any others. Returns the share of them that is kept."""
        wanted = rows.tolist()
        if missing := [row for row in wanted if row not in self._slots]:
            self.forget(self._slots.keys() - set(wanted))
            for part, encoded in self._encode(missing[: len(self._free)]):
                self._write(part, encoded)
        return len(self._slots) / len(wanted) if missing else 1.0

    def _slots_of(self, rows: Tensor) -> Tensor:
        """Return the slot of each row, or -1 for one that is not kept."""
        return torch.tensor([self._slots.get(row, -1) for row in rows.tolist()])

    def _fetch(self, rows: Tensor) -> Callable[[], Batch] | None:
        if self._far is None:
            return None
        places = self._slots_of(rows) - self._on_device
        return self._far.fetch(places[places >= 0].tolist()) if (places >= 0).any() else None

    @torch.no_grad()
    def _encode(self, rows: list[int]) -> Iterator[tuple[list[int], Batch]]:
        for start in range(0, len(rows), self._encode_batch):
            assert self._observations is not None, "a cache that holds every row misses none"
            part = rows[start : start + self._encode_batch]
            yield part, self._policy.encode(self._observations[part]).to(self._device)

    def _write(self, rows: list[int], encoded: Batch) -> None:
        if self._near is None:
            self._near = encoded.allocate(self._on_device, self._device)
            if self._size > self._on_device:
                self._far = PinnedRows(encoded, self._size - self._on_device, self._device)
        slots = [heapq.heappop(self._free) for _ in rows]  # ascending
        self._slots |= zip(rows, slots, strict=True)
        near = sum(slot < self._on_device for slot in slots)
        if near:
            self._near[upload(torch.tensor(slots[:near]), self._device)] = encoded[:near]
        if self._far is not None and near < len(rows):
            self._far.write([slot - self._on_device for slot in slots[near:]], encoded[near:].to(self._device))
