"""Frames kept as bytes, for a backbone that is trained and so must see them again."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vla_rl.contracts import Conventions, Observation
from vla_rl.policy import Batch
from vla_rl.policy.frames import frames_on

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Frames(Batch):
    """T moments, oldest first, of the cameras of some conventions, turned as those expect."""

    pixels: Tensor  # uint8 [B, T, cameras, H, W, 3]; a smaller camera fills the top left
    sizes: Tensor  # [B, cameras, 2]: each camera's own height and width

    @classmethod
    def of(cls, moments: list[Observation], conventions: Conventions, device: torch.device = _HOST) -> Self:
        turned = [list(frames_on(moment, conventions, device).values()) for moment in moments]
        sizes = torch.tensor([frames.shape[1:3] for frames in turned[0]])
        rows = len(moments[0])
        pixels = turned[0][0].new_zeros(rows, len(moments), len(sizes), *sizes.amax(0).tolist(), 3)
        for time, cameras in enumerate(turned):
            for camera, frames in enumerate(cameras):
                pixels[:, time, camera, : frames.shape[1], : frames.shape[2]] = frames
        return cls(pixels, sizes.repeat(rows, 1, 1))

    def images(self) -> list[Tensor]:
        """For each camera, float32 `[B, T, 3, H, W]` in [0, 1]."""
        return [
            self.pixels[:, :, camera, :height, :width].movedim(4, 2).contiguous().float() / 255
            for camera, (height, width) in enumerate(self.sizes[0].tolist())
        ]
