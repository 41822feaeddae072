"""One episode as replay stores it: a safetensors file."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.inputs import Percept
from vla_rl.storage import damaged, read_tensors, write_tensors

# The names of the file's tensors.
_SEEN = ("vector", "frames", "base")
_BY_STEP = ("choices", "executed", "intervened")
_FACTS = ("actions", "success", "terminated")
_OPTIONAL = ("proposed", "role", "affine")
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
    proposed: Tensor | None = None  # [T, A]: the agent's own choices, if a person overruled any
    role: int | None = None  # a `guard.Role`
    affine: Tensor | None = None  # [P]: a residual's

    def __len__(self) -> int:
        return len(self.choices)

    @property
    def unaided(self) -> bool:
        """Whether it is a success of the agent's own."""
        return self.success and not self.intervened.any()

    @property
    def unaided_steps(self) -> int:
        """How many steps come before the first takeover."""
        return int((self.intervened.cumsum(dim=0) == 0).sum())

    def write(self, path: Path) -> None:
        values = {name: getattr(self, name) for name in (*_BY_STEP, *_FACTS, *_OPTIONAL)}
        tensors = {name: torch.as_tensor(value) for name, value in values.items() if value is not None}
        write_tensors(path, tensors | {name: getattr(self.seen, name) for name in _SEEN})

    @classmethod
    def read(cls, path: Path) -> "Experience":
        stored = read_tensors(path)
        if missing := [name for name in (*_SEEN, *_BY_STEP, *_FACTS) if name not in stored]:
            raise damaged(path, f"it lacks {', '.join(missing)}")
        found = {name: stored[name] for name in (*_BY_STEP, *_FACTS, *_OPTIONAL) if name in stored}
        values: dict[str, Any] = {name: each if each.ndim else each.item() for name, each in found.items()}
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


@dataclass(frozen=True)
class Targets:
    """What each of an episode's T steps teaches the critics."""

    choices: Tensor  # [T, A]
    hops: Tensor  # [T], as are the others. 0 for a step that is left out.
    rewards: Tensor
    discounts: Tensor
    guided: Tensor  # whether it holds a person's action


def targets_of(episode: Experience, gamma: float, n: int, learns_from_people: bool) -> Targets:
    """A takeover is a failed ending for the agent, so that none of its choices earns the person's result.

    That holds for the steps before it, and for the choice that was overruled in its first step. The person's other
    steps go on to what they led to, and are left out unless the agent `learns_from_people`.
    """
    choices, by_person = episode.choices.clone(), episode.intervened
    takeovers = by_person & ~torch.cat([by_person.new_zeros(1), by_person[:-1]])
    overruled = takeovers & (episode.proposed is not None or not learns_from_people)
    if episode.proposed is not None:
        choices[overruled] = episode.proposed[overruled]

    starts = takeovers.nonzero()[:, 0].tolist()
    cuts = sorted({0, *starts, *(overruled.nonzero()[:, 0] + 1).tolist(), len(episode)})
    pieces = []
    for first, stop in pairwise(cuts):
        failed = stop in starts or bool(overruled[first])
        pieces.append(n_step(stop - first, episode.success and not failed, episode.terminated or failed, gamma, n))
    hops, rewards, discounts = (torch.cat(part) for part in zip(*pieces, strict=True))
    guided = by_person & ~overruled
    if not learns_from_people:
        hops[guided], guided = 0, torch.zeros_like(guided)
    return Targets(choices, hops, rewards, discounts, guided)
