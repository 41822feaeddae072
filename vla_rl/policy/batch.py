"""Frozen dataclasses of tensors that are sliced and moved as one, and uploading frames to a device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Array, Conventions, Observation


@dataclass(frozen=True)
class Batch:
    """The base of a dataclass whose every field is a tensor with the batch as its first axis, or another `Batch`."""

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
        """Return an uninitialised batch of `rows` such samples. Host memory is committed only as it is written."""
        return self.map(lambda tensor: torch.empty((rows, *tensor.shape[1:]), dtype=tensor.dtype, device=device))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


B = TypeVar("B", bound=Batch)


def concatenate(parts: Sequence[B]) -> B:
    columns = zip(*(part.tensors() for part in parts), strict=True)
    return parts[0].map(lambda _: torch.cat(next(columns)))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, but a copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def frames_on(observation: Observation, conventions: Conventions, device: torch.device) -> dict[str, Tensor]:
    """Return uint8 frames `[B, H, W, 3]` on `device`, by the checkpoint's camera key and flipped as it expects."""
    images = {role: observation.images[role] for role in conventions.cameras}
    if any(isinstance(frames, np.ndarray) and min(frames.strides) < 0 for frames in images.values()):
        # PyTorch refuses a reversed view. `sft` reverses its frames as the conventions do, so flipping here is free.
        return {key: _upload_frames(frames, device) for key, frames in conventions.frames(observation).items()}
    images = {role: _upload_frames(frames, device) for role, frames in images.items()}
    return conventions.frames(Observation(images, observation.state, observation.instructions))


def _upload_frames(frames: Array, device: torch.device) -> Tensor:
    """Copies a read-only array first, such as one from a server's message, since PyTorch warns of those."""
    tensor = frames if isinstance(frames, Tensor) else torch.from_numpy(np.require(frames, requirements="W"))
    return upload(tensor, device)
