"""One episode as replay stores it: a safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.senses import Percept
from vla_rl.storage import damaged, read_tensors, write_tensors

# The names of the file's tensors.
_SEEN = ("vector", "frames", "base")
_BY_STEP = ("choices", "executed", "intervened")
_FACTS = ("actions", "success", "terminated")
_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Experience:
    """T steps."""

    seen: Percept  # [T + 1]: before each step, and the true last one
    choices: Tensor  # [T, A]: what the critics learn about
    executed: Tensor  # [T, C, D]: the actions that were really executed; zero past the episode's end
    intervened: Tensor  # [T]: whether a person chose any of them
    actions: int  # how many there were
    success: bool  # the only reward is 1, for the last step of a success
    terminated: bool  # false if it was cut short, and so has a future

    def __len__(self) -> int:
        return len(self.choices)

    def write(self, path: Path) -> None:
        tensors = {name: torch.as_tensor(getattr(self, name)) for name in (*_BY_STEP, *_FACTS)}
        write_tensors(path, tensors | {name: getattr(self.seen, name) for name in _SEEN})

    @classmethod
    def read(cls, path: Path) -> "Experience":
        stored = read_tensors(path)
        if missing := [name for name in (*_SEEN, *_BY_STEP, *_FACTS) if name not in stored]:
            raise damaged(path, f"it lacks {', '.join(missing)}")
        values: dict[str, Any] = {name: stored[name] for name in _BY_STEP} | {
            name: stored[name].item() for name in _FACTS
        }
        return cls(Percept(*(stored[name] for name in _SEEN)), **values)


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
