"""The two of openpi's transforms for which LeRobot has no processor step."""

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Conventions, Observation

IMAGE_SIZE = 224


def tidy(instruction: str) -> str:
    return instruction.strip().replace("_", " ").replace("\n", " ")


def fitted_frames(observation: Observation, conventions: Conventions) -> dict[str, Tensor]:
    """`[B, 3, 224, 224]` in [0, 1], by the checkpoint's key."""
    return {
        key: torch.from_numpy(np.stack([_fit(frame) for frame in frames])).permute(0, 3, 1, 2).contiguous() / 255
        for key, frames in conventions.frames(observation.on_host()).items()
    }


def _fit(frame: np.ndarray) -> np.ndarray:
    """Centred on black. Pillow's bilinear filter widens as it shrinks, which LeRobot's does not."""
    from PIL import Image

    ratio = max(frame.shape[:2]) / IMAGE_SIZE
    height, width = (int(side / ratio) for side in frame.shape[:2])
    top, left = (IMAGE_SIZE - height) // 2, (IMAGE_SIZE - width) // 2
    resized = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR))
    return np.pad(resized, ((top, IMAGE_SIZE - height - top), (left, IMAGE_SIZE - width - left), (0, 0)))
