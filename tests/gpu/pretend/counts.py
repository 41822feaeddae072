"""Counting what a program asks of the GPU."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_NOT_THE_CALLER = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


@dataclass
class Counts:
    """A replayed graph is one launch and adds no `kernels`. Its matrix products count at each replay."""

    kernels: int = 0  # operators that the host launches; views, allocations and transfers are none
    graph_launches: int = 0
    pinned_uploads: int = 0
    pageable_uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    waits: int = 0  # times that the host waits for the GPU, which includes every blocking transfer
    products: int = 0  # matrix products, convolutions and fused attentions
    flops: int = 0
    tensor_core_products: int = 0  # 16-bit, or float32 with TF32 on
    tensor_core_flops: int = 0
    operators: Counter[str] = field(default_factory=Counter, repr=False)  # `kernels` by name
    lines: Counter[tuple[str, str]] = field(default_factory=Counter, repr=False)  # by (field, "file:line")
    by_line: bool = field(default=False, repr=False)


_open: list[Counts] = []


@contextmanager
def counting(by_line: bool = False) -> Iterator[Counts]:
    """Count what every thread does inside the block. Blocks may nest."""
    counts = Counts(by_line=by_line)
    _open.append(counts)
    try:
        yield counts
    finally:
        _open[:] = [each for each in _open if each is not counts]


def count(event: str, **amounts: int) -> None:
    """Add one to the field `event`, and `amounts` to theirs."""
    for counts in _open:
        for name, amount in {event: 1, **amounts}.items():
            setattr(counts, name, getattr(counts, name) + amount)
        if counts.by_line:
            counts.lines[event, _calling_line()] += 1


def count_kernel(name: str) -> None:
    count("kernels")
    for counts in _open:
        counts.operators[name] += 1


def _calling_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return "/".join(Path(frame.f_code.co_filename).parts[-2:]) + f":{frame.f_lineno}"
