"""Frames kept as bytes, for a backbone that is trained and so must see them again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.contracts import Conventions, Observation
from vla_rl.policy import Batch, frames_on

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Frames(Batch):
    """T moments, oldest first, of several cameras. They may differ in size, so they form a chain."""

    first: Tensor  # uint8 [B, T, H, W, 3]
    others: Batch  # the other cameras' `Frames`, or an empty `Batch`

    @classmethod
    def of(cls, moments: list[Observation], conventions: Conventions, device: torch.device = _HOST) -> "Frames":
        """The cameras of `conventions`, turned as those expect."""
        turned = [frames_on(moment, conventions, device).values() for moment in moments]
        return cls.chain([torch.stack(camera, dim=1) for camera in zip(*turned, strict=True)])

    @classmethod
    def chain(cls, cameras: Sequence[Tensor]) -> "Frames":
        return cls(cameras[0], cls.chain(cameras[1:]) if len(cameras) > 1 else Batch())

    def images(self) -> list[Tensor]:
        """For each camera, float32 `[B, T, 3, H, W]` in [0, 1]."""
        return [pixels.movedim(4, 2).contiguous().float().div_(255) for pixels in self.tensors()]
