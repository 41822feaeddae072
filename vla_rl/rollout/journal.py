"""What a worker was told since its episodes began, from which another can be brought to the same state."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from vla_rl.contracts import Observation, Step


@dataclass(frozen=True)
class Request:
    method: str
    slots: Sequence[int]  # numbered from the worker's first
    rows: Any = None  # an array or a list, with an entry for each slot
    common: tuple[object, ...] = ()

    def arguments(self) -> tuple[object, ...]:
        return list(self.slots), *([] if self.rows is None else [self.rows]), *self.common

    def take(self, rows: list[int]) -> "Request":
        kept = self.rows
        if kept is not None:
            kept = kept[rows] if isinstance(kept, np.ndarray) else [kept[row] for row in rows]
        return replace(self, slots=[self.slots[row] for row in rows], rows=kept)


@dataclass(frozen=True)
class Entry:
    request: Request
    trace: Mapping[str, np.ndarray]  # what `_trace` kept of the reply

    def repeats_in(self, reply: Any) -> bool:
        """Without any state there is no telling, and it counts as not."""
        if isinstance(reply, Observation) and not reply.state:
            return False
        again = _trace(reply)
        return all(np.array_equal(values, again[name], equal_nan=True) for name, values in self.trace.items())


class Journal:
    """It holds an episode until it ends, or for one that is filmed until its slot is reset."""

    def __init__(self) -> None:
        self._numbers = count()
        self._slots: dict[int, list[tuple[int, Entry, int]]] = {}  # the entry's number, and the slot's row in it
        self._filmed: set[int] = set()

    def note(self, request: Request, reply: Any) -> None:
        """`request` has been answered. The first of a reset's `common` holds the slots that are filmed."""
        if request.method == "reset":
            self.forget(request.slots)
            self._slots |= {slot: [] for slot in request.slots}
            self._filmed |= set(request.common[0])  # type: ignore[call-overload]
        elif request.method not in ("step", "expert_actions"):  # an expert may have a memory
            return
        number, entry = next(self._numbers), Entry(request, _trace(reply))
        for row, slot in enumerate(request.slots):
            if slot in self._slots:
                self._slots[slot].append((number, entry, row))
        if isinstance(reply, Step):
            self.forget([*{request.slots[row] for row in np.flatnonzero(ended(reply)).tolist()} - self._filmed])

    def forget(self, slots: Sequence[int] | None = None) -> None:
        for slot in list(self._slots) if slots is None else slots:
            self._slots.pop(slot, None)
            self._filmed.discard(slot)

    def replay(self) -> Iterator[Entry]:
        """In the same order and the same batches, as a simulator that steps all slots at once needs them."""
        entries, rows = {}, defaultdict(list)
        for notes in self._slots.values():
            for number, entry, row in notes:
                entries[number] = entry
                rows[number].append(row)
        for number, entry in sorted(entries.items()):
            kept = sorted(rows[number])
            yield Entry(entry.request.take(kept), {name: values[kept] for name, values in entry.trace.items()})


def ended(step: Step) -> np.ndarray:
    return step.terminated | step.truncated


def _trace(reply: Any) -> dict[str, np.ndarray]:
    if isinstance(reply, Step):
        return _trace(reply.observation) | {"": ended(reply)}
    state = reply.state if isinstance(reply, Observation) else {}
    return {name: np.array(values) for name, values in state.items()}  # a view would keep the frames beside it alive
