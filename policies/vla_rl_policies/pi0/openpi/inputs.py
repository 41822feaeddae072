"""The two of openpi's transforms for which LeRobot has no processor step."""

from torch import Tensor
from torch.nn import functional

from vla_rl_policies.resize import resize_like_pillow

IMAGE_SIZE = 224


def tidy(instruction: str) -> str:
    return instruction.strip().replace("_", " ").replace("\n", " ")


def fit_frames(frames: Tensor) -> Tensor:
    """uint8 `[B, H, W, 3]` as `[B, 224, 224, 3]`, centred on black. openpi resizes with Pillow; LeRobot does not."""
    ratio = max(frames.shape[1:3]) / IMAGE_SIZE
    height, width = (max(int(side / ratio), 1) for side in frames.shape[1:3])
    top, left = (IMAGE_SIZE - height) // 2, (IMAGE_SIZE - width) // 2
    borders = 0, 0, left, IMAGE_SIZE - width - left, top, IMAGE_SIZE - height - top
    return functional.pad(resize_like_pillow(frames, height, width), borders)
