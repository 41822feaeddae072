"""One episode as replay stores it: a safetensors file."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.storage import damaged, read_tensors, write_tensors

_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Experience:
    """T steps. The first three fields are a `Percept` of T + 1 rows: one before each step, and the true last one."""

    vector: Tensor
    frames: Tensor
    base: Tensor
    choices: Tensor  # [T, A]: what the critics learn about
    executed: Tensor  # [T, C, D]: the actions that were really executed; zero past the episode's end
    intervened: Tensor  # [T]: whether a person chose any of them
    actions: Tensor  # []: how many there were
    success: Tensor  # []: the only reward is 1, for the last step of a success
    terminated: Tensor  # []: false if it was cut short, and so has a future

    def __len__(self) -> int:
        return len(self.choices)

    def write(self, path: Path) -> None:
        write_tensors(path, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def read(cls, path: Path) -> "Experience":
        try:
            return cls(**read_tensors(path))
        except TypeError as error:
            raise damaged(path, "it holds no episode") from error


def frames_offset(path: Path) -> int:
    """The byte of a stored episode at which its first frame begins."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        return _HEADER_LENGTH_BYTES + length + json.loads(file.read(length))["frames"]["data_offsets"][0]


def n_step(steps: int, success: bool, terminated: bool, gamma: float, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each step: how many steps on its target looks, the discounted reward until then, and that value's weight."""
    left = torch.arange(steps, 0, -1)
    hops, ends = left.clamp(max=n), left <= n
    return hops, gamma ** (hops - 1.0) * (ends & success), gamma ** hops.float() * ~(ends & terminated)
