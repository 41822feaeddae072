"""What the small networks are given of an observation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Camera, Conventions, EnvSpec, Observation
from vla_rl.contracts.arrays import Array
from vla_rl.policy import Batch

_TOOL = {"eef_pos", "eef_quat", "finger_pos"}
# The least scale of each, in N, N·m, and m/s or rad/s. A warm-up without contact shows only the sensor's noise, and
# against that every later contact would look alike.
CONTACT_SCALES = {"eef_force": 2.0, "eef_torque": 0.3, "eef_vel": 0.02}


@dataclass(frozen=True)
class Percept(Batch):
    """All that replay keeps of an observation."""

    vector: Tensor  # [B, F]: a frozen encoder's features, or the state and which instruction it is
    frames: Tensor  # uint8 [B, cameras, H, W, 3]; with a frozen encoder there are no cameras
    base: Tensor  # [B, D]: what the base policy would do, for a residual; else [B, 0]


@dataclass(frozen=True)
class InputSpec:
    """With `frozen`, the base policy does the seeing, and the last three fields are empty."""

    frozen: bool
    vector_size: int
    cameras: tuple[str, ...] = ()
    frame_size: tuple[int, int] = (0, 0)
    instructions: tuple[str, ...] = ()

    @classmethod
    def own(cls, spec: EnvSpec, image_size: int, task_state: bool = True) -> "InputSpec":
        instructions = tuple(dict.fromkeys(task.instruction for task in spec.tasks))
        height, width = (
            min(max((size[axis] for size in spec.cameras.values()), default=0), image_size) for axis in (0, 1)
        )
        size = own_conventions(spec, task_state).state_size(spec)
        size += len(instructions) if len(instructions) > 1 else 0
        return cls(False, size, tuple(spec.cameras), (height, width), instructions)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "InputSpec":
        tuples: dict[str, Any] = {key: tuple(values[key]) for key in ("cameras", "frame_size", "instructions")}
        return cls(**values | tuples)

    def read(self, observation: Observation, conventions: Conventions, device: torch.device) -> Percept:
        """For a trained encoder."""
        choices = self.instructions if len(self.instructions) > 1 else ()  # one task may be worded in any way
        told = np.array([[text == known for known in choices] for text in observation.instructions])
        parts = [conventions.state_vector(observation), told] if conventions.state else [told]
        blind = seen_by_base(torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32)).to(device))
        frames = [self._shrink(observation.images[role], device) for role in self.cameras]
        return replace(blind, frames=torch.stack(frames, dim=1)) if frames else blind

    def _shrink(self, frames: Array, device: torch.device) -> Tensor:
        pixels = torch.as_tensor(frames, device=device)
        if tuple(pixels.shape[1:3]) == self.frame_size:
            return pixels
        shrunk = functional.interpolate(pixels.permute(0, 3, 1, 2).float(), self.frame_size, mode="area")
        return shrunk.round().byte().permute(0, 2, 3, 1)


def least_scales(conventions: Conventions, spec: EnvSpec) -> list[float]:
    """For each number of the state, with which a trained encoder's vector begins."""
    sizes = {name: replace(conventions, state=(name,)).state_size(spec) for name in conventions.state}
    return [CONTACT_SCALES.get(name, 0.0) for name, size in sizes.items() for _ in range(size)]


def seen_by_base(features: Tensor) -> Percept:
    rows = len(features)
    return Percept(features, features.new_zeros((rows, 0, 0, 0, 3), dtype=torch.uint8), features.new_zeros((rows, 0)))


def own_conventions(spec: EnvSpec, task_state: bool = True) -> Conventions:
    """Every camera and all the state, but for the arm's joints where the tool's pose and fingers are given."""
    cameras, state = {role: Camera(role) for role in spec.cameras}, tuple(spec.state)
    if set(state) >= _TOOL:
        others = [name for name in state if name not in {*_TOOL, "joint_pos", "gripper_pos"}]
        state = (*Conventions.state, *others) if task_state else Conventions.state
    return Conventions(spec.action, cameras, state, "positive_x", state_frame=spec.state_frame)
