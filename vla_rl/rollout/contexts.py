"""Keeping what `Policy.encode` gave during a rollout, within a budget."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, Policy
from vla_rl.rollout.observations import ObservationStore


@dataclass(frozen=True)
class Capacity:
    """How many contexts may be kept at once."""

    device: int
    host: int

    @property
    def total(self) -> int:
        return self.device + self.host


class ContextCache:
    """Contexts by row number. They fill the policy's device first, then host memory.

    If there may be more `rows` than room, each row's observation is kept too, and `blocks` encodes it again.
    """

    def __init__(self, policy: Policy, rows: int, capacity: Capacity | None = None) -> None:
        capacity = capacity or Capacity(0, rows)
        self._policy, self._size, self._on_device = policy, min(capacity.total, rows), min(capacity.device, rows)
        self._rows = rows
        self._observations: ObservationStore | None = None
        self._slots: dict[int, int] = {}
        self._free = list(range(self._size))  # a heap: the lowest slots are on the device
        self._tiers: tuple[Batch, Batch] | None = None
        self._encode_batch = 1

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

    def clear(self) -> None:
        self.forget(list(self._slots))

    def get(self, rows: Tensor) -> Batch:
        """Rows of the present block, on the policy's device."""
        assert self._tiers is not None, "nothing was put"
        near, far = self._tiers
        slots = torch.tensor([self._slots[row] for row in rows.tolist()])
        is_near = slots < self._on_device
        if not is_near.any():
            return far[slots - self._on_device].to(self._policy.device)
        gathered = near[slots.masked_fill(~is_near, 0)]
        gathered[~is_near] = far[slots[~is_near] - self._on_device]
        return gathered

    def count_blocks(self, rows: Tensor) -> int:
        return math.ceil(len(rows) / self._size)

    def blocks(self, rows: Tensor, shuffler: torch.Generator, at_least: int = 1) -> Iterator[Tensor]:
        """Places in `rows`: all at once, or as random blocks of equal size. `get` serves the latest block."""
        count = max(self.count_blocks(rows), at_least)
        order = torch.arange(len(rows)) if count == 1 else torch.randperm(len(rows), generator=shuffler)
        waiting = rows[order].tolist()
        for block in order.tensor_split(count):
            wanted, waiting = waiting[: len(block)], waiting[len(block) :]
            self._load(wanted, waiting)
            yield block

    def _load(self, wanted: list[int], later: list[int]) -> None:
        missing = [row for row in wanted if row not in self._slots]
        if not missing:
            return
        assert self._observations is not None, "a cache that holds every row misses none"
        # Give up first what is not needed again, then what is needed last.
        spare = sorted(self._slots.keys() - {*wanted, *later}) + [row for row in later[::-1] if row in self._slots]
        self.forget(spare[: max(len(missing) - len(self._free), 0)])
        for start in range(0, len(missing), self._encode_batch):
            rows = missing[start : start + self._encode_batch]
            self._write(rows, self._policy.encode(self._observations[rows]))

    def _write(self, rows: list[int], encoded: Batch) -> None:
        if self._tiers is None:
            on_host = self._size - self._on_device
            self._tiers = encoded.allocate(self._on_device, self._policy.device), encoded.allocate(on_host)
        slots = [heapq.heappop(self._free) for _ in rows]  # ascending
        self._slots |= zip(rows, slots, strict=True)
        near = sum(slot < self._on_device for slot in slots)
        if near:
            self._tiers[0][torch.tensor(slots[:near])] = encoded[:near]
        if near < len(rows):
            self._tiers[1][torch.tensor(slots[near:]) - self._on_device] = encoded[near:]
