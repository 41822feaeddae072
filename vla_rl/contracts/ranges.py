"""The range of a setting, stated beside its default."""

from __future__ import annotations

from dataclasses import field
from typing import Any

MAX_EPISODES = 100_000
"""For each task, or in one iteration."""
MAX_BATCH = 65_536
"""Rows of a batch, or slots of a simulator."""
MAX_WIDTH = 16_384
"""Units of a layer."""
MAX_PIXELS = 4_096
"""A side of a frame."""
MAX_GIB = 1_000_000
"""Of a memory budget."""
MAX_STEPS = 100_000
"""Actions of one episode."""


def bounded(
    default: Any, *, ge: float | None = None, gt: float | None = None, le: float | None = None, lt: float | None = None
) -> Any:
    """A dataclass field whose value is refused outside these bounds, when settings are read.

    They do not apply to null, and they hold for each entry of a tuple. A subclass that changes the default keeps them.
    """
    bounds = {name: bound for name, bound in {"ge": ge, "gt": gt, "le": le, "lt": lt}.items() if bound is not None}
    return field(default=default, metadata={"bounds": bounds})
