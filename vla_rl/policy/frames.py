"""Bringing an observation's frames to the policy's device."""

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Conventions, Observation
from vla_rl.contracts.arrays import Array


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, but a copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def frames_on(observation: Observation, conventions: Conventions, device: torch.device) -> dict[str, Tensor]:
    """uint8 `[B, H, W, 3]` by the checkpoint's key. They go up as bytes, and are turned on `device`."""
    images = {role: observation.images[role] for role in conventions.cameras}
    if any(isinstance(frames, np.ndarray) and min(frames.strides) < 0 for frames in images.values()):
        # PyTorch takes no reversed view. Those of `sft` are reversed as the conventions turn them, so this is free.
        return {key: _up(frames, device) for key, frames in conventions.frames(observation).items()}
    images = {role: _up(frames, device) for role, frames in images.items()}
    return conventions.frames(Observation(images, observation.state, observation.instructions))


def _up(frames: Array, device: torch.device) -> Tensor:
    """A message's arrays are read-only, which PyTorch warns of."""
    tensor = frames if isinstance(frames, Tensor) else torch.from_numpy(np.require(frames, requirements="W"))
    return upload(tensor, device)
