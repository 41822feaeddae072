"""ManiSkill's tasks draw from torch's global generators, which are also the trainer's."""

from __future__ import annotations

import torch


class Generators:
    """Within `with`, the global generators of the CPU and of `device` hold a state that is the simulator's own."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])
        self._aside = [torch.Generator(each.device).manual_seed(0).get_state() for each in self._generators]

    def seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for place, generator in enumerate(self._generators):
            state = generator.get_state()
            generator.set_state(self._aside[place])
            self._aside[place] = state
