"""An episode's identity, from which its start state and its policy noise follow."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

SPLITS = ("train", "val", "test")


def derive_seed(*parts: str | int) -> int:
    """A 64-bit seed that depends on `parts` alone, on every machine and in every process."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Episode:
    """`task` is the index in the whole suite. `draw` tells apart visits to one start state."""

    suite: str
    task: int
    split: str
    index: int
    draw: int = 0

    @property
    def start_seed(self) -> int:
        return derive_seed("start", self.suite, self.task, self.split, self.index)

    def noise_seed(self, seed: int) -> int:
        return derive_seed("noise", self.start_seed, self.draw, seed)
