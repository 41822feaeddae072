"""What is kept of an observation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from vla_rl.policy import Batch


@dataclass(frozen=True)
class Frames(Batch):
    """A chain of cameras, since they may differ in size. It ends in an empty `Batch`."""

    first: Tensor  # [B, 3, H, W]: uint8, unless the checkpoint normalises pixels
    others: Batch

    @classmethod
    def chain(cls, cameras: Sequence[Tensor]) -> "Frames":
        return cls(cameras[0], cls.chain(cameras[1:]) if len(cameras) > 1 else Batch())

    def pixels(self) -> Iterator[Tensor]:
        return (each if each.is_floating_point() else each.float().div_(255) for each in self.tensors())


@dataclass(frozen=True)
class PiInputs(Batch):
    """All that can be kept while the backbone is trained."""

    frames: Frames
    tokens: Tensor  # [B, text length]
    mask: Tensor  # likewise: false on padding
    state: Tensor  # [B, S], normalised
    anchor: Tensor  # [B, S], as observed: relative actions start from it


@dataclass(frozen=True)
class PiContext(Batch):
    """The prefix of T tokens: the patches of each camera that has frames, then the text."""

    keys: Tensor  # [B, layers, heads, T, head size], in the backbone's dtype
    values: Tensor  # likewise
    mask: Tensor  # [B, T]: false on text padding
    summary: Tensor  # [B, 2 * backbone width]: the mean output over the patches, and over the text
    state: Tensor
    anchor: Tensor
