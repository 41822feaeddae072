"""Frozen dataclasses of tensors that can be sliced and moved as one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self, TypeVar

import torch
from torch import Tensor

from vla_rl.policy.frames import upload


@dataclass(frozen=True)
class Batch:
    """Every field is a tensor with the batch as its first axis, or another `Batch`."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        values = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(v.map(function) if isinstance(v, Batch) else function(v) for v in values))

    def tensors(self) -> Iterator[Tensor]:
        for field in fields(self):
            value = getattr(self, field.name)
            yield from value.tensors() if isinstance(value, Batch) else [value]

    def __len__(self) -> int:
        return len(next(self.tensors()))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def __setitem__(self, rows: Tensor | slice, values: "Batch") -> None:
        for ours, theirs in zip(self.tensors(), values.tensors(), strict=True):
            ours[rows] = theirs.to(ours.device)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: upload(tensor, device))

    def allocate(self, rows: int, device: torch.device | None = None) -> Self:
        """Memory for `rows` samples like these. On the host, the system commits it only as it is written."""
        return self.map(lambda tensor: torch.empty((rows, *tensor.shape[1:]), dtype=tensor.dtype, device=device))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


B = TypeVar("B", bound=Batch)


def concatenate(parts: Sequence[B]) -> B:
    columns = zip(*(part.tensors() for part in parts), strict=True)
    return parts[0].map(lambda _: torch.cat(next(columns)))
