"""Isaac's tasks draw from the global generators, which in this process are the trainer's too."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vla_rl_sims.devices import without_tf32


@contextmanager
def seeded(seed: int, *devices: Any) -> Iterator[None]:
    """Python's, NumPy's and torch's generators follow from `seed` within, and are as before afterwards.

    Gradients and inference mode are off: a task updates in place the tensors that earlier calls made. So is TF32.
    """
    import torch  # Isaac Gym must come first

    named = [torch.device(device) for device in devices]
    gpus = sorted({torch.cuda.current_device() if d.index is None else d.index for d in named if d.type == "cuda"})
    states = random.getstate(), np.random.get_state()
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(gpus), without_tf32():
            random.seed(seed)
            np.random.seed(seed % 2**32)
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)  # torch.manual_seed would reach the other GPUs
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def draws(work: Callable[[], object], device: Any) -> bool:
    """Run `work`, and say whether it drew from one of those generators."""
    import torch

    def next_numbers() -> list[float]:
        return [random.random(), np.random.random(), *(torch.rand(1, device=each).item() for each in ("cpu", device))]

    with seeded(0, device):
        untouched = next_numbers()
    with seeded(0, device):
        work()
        return next_numbers() != untouched
