"""Bringing an observation's frames to the policy's device."""

import torch
from torch import Tensor

from vla_rl.contracts import Conventions, Observation


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, but a copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def frames_on(observation: Observation, conventions: Conventions, device: torch.device) -> dict[str, Tensor]:
    """uint8 `[B, H, W, 3]` by the checkpoint's key. They go up as bytes, and are turned on `device`."""
    images = {role: upload(torch.as_tensor(observation.images[role]), device) for role in conventions.cameras}
    return conventions.frames(Observation(images, observation.state, observation.instructions))
