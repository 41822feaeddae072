"""An Isaac task as a `WorldBatch`, and the interface and seeding that Isaac Lab and Isaac Gym share."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from vla_rl.contracts import (
    Array,
    EnvSpec,
    Episode,
    InputError,
    Verdict,
    WorldBatch,
    derive_seed,
    require,
    to_numpy,
    unknown,
)
from vla_rl_sims.devices import without_tf32
from vla_rl_sims.mapping import ObservationMap, as_flags, leaves


class IsaacBatch(WorldBatch):
    def __init__(self, task: IsaacTask, mapping: ObservationMap, success: str, spec: EnvSpec) -> None:
        self._task, self._mapping, self._success = task, mapping, success
        self._noise_seed = 0
        self.film_every = max(1, round(spec.action.rate_hz / 10))  # a picture draws every slot
        self._check_mapping(spec)

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        self._noise_seed = derive_seed(*(episode.noise_seed(0) for episode in episodes))
        self._task.reset({slot: episode.start_seed for slot, episode in zip(slots, episodes)})

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        self._noise_seed = derive_seed(self._noise_seed)
        self._task.step(actions, self._noise_seed)
        arrays = self._task.arrays([self._success])
        flags = [self._flags(arrays, path) for path in (self._success, "terminated", "truncated")]
        return np.select(flags, [Verdict.SUCCESS, Verdict.FAILURE, Verdict.TIMEOUT], Verdict.GOING)

    def rewards(self) -> Array | None:
        rewards = self._task.rewards
        return None if rewards is None else rewards.reshape(-1)

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        return self._mapping.read(self._observation(), slots)

    def close(self) -> None:
        self._task.close()

    def _observation(self) -> dict[str, Array]:
        return self._task.arrays(sorted(self._mapping.paths))

    def _flags(self, arrays: Mapping[str, Array], path: str) -> np.ndarray:
        single = [name for name, array in arrays.items() if np.prod(array.shape) == self._task.size]
        if path not in single:
            raise InputError(f"sim.success names '{path}', but the task's flags are: {', '.join(single)}.")
        return as_flags(to_numpy(arrays[path]).reshape(-1), path)

    def _check_mapping(self, spec: EnvSpec) -> None:
        """Reset and step once, so that a wrong mapping is refused before any weights load."""
        task = self._task
        expected = f"{task.action_size}, the size of the task's actions"
        require(spec.action.size == task.action_size, "sim.action.size", spec.action.size, expected)
        task.reset(dict.fromkeys(range(task.size), 0))
        check_sizes(spec, *self._mapping.sizes(self._observation()), task.rate_hz)
        if "eef_pos" in spec.state and task.origins is not None:
            _refuse_world_frame(self.observe(range(task.size))[1]["eef_pos"], task.origins)
        self.act(np.zeros((task.size, task.action_size), np.float32), np.ones(task.size, bool))


class IsaacTask(ABC):
    """The `size` copies of one task. A copy that has finished is not reset until `reset` names it."""

    env: Any
    size: int
    action_size: int
    rate_hz: float | None  # None: the task does not say
    origins: np.ndarray | None = None  # [N, 3], where the copies share one world frame
    rewards: Array | None = None  # [N] of the latest step; None: the task defines no reward

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> None:
        """Start a new episode in each slot of `seeds`, from its seed."""

    @abstractmethod
    def step(self, actions: np.ndarray, seed: int) -> None:
        """Execute `actions` `[N, D]`. `seed` is for the task's noise."""

    @abstractmethod
    def results(self) -> dict[str, Any]:
        """Return the latest observation's groups, `extras`, and after a step `terminated` and `truncated`."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release the simulator."""

    def arrays(self, paths: Sequence[str]) -> dict[str, Array]:
        """Return every array of `results` by path, and those of `paths` that are read only on demand."""
        found = {path: self.fetch(path) for path in paths}
        listed = {path: array for path, array in leaves(self.results()).items() if array.shape[:1] == (self.size,)}
        return {**listed, **{path: array for path, array in found.items() if array is not None}}

    def fetch(self, path: str) -> Array | None:
        """Read a path on demand: `env/NAME/...` is an attribute of the task. Returns None for any other path."""
        root, *names = path.split("/")
        return self.follow(self.env, names, path) if root == "env" else None

    def follow(self, value: Any, names: Sequence[str], path: str) -> Array:
        """Return the array `[N, ...]` that the attributes or keys `names` lead to from `value`."""
        for name in names:
            if isinstance(value, Mapping) and name in value:
                value = value[name]
            elif not isinstance(value, Mapping) and hasattr(value, name):
                value = getattr(value, name)
            else:
                known = value if isinstance(value, Mapping) else [each for each in dir(value) if each[0] != "_"]
                raise unknown(f"name in {path}:", name, map(str, known))
        value = getattr(value, "torch", value)  # Isaac Lab's data are views of Warp arrays
        if tuple(getattr(value, "shape", ()))[:1] != (self.size,):
            raise InputError(f"{path} is a {type(value).__name__}, but it must be an array with a row for each slot.")
        return value


@contextmanager
def seeded(seed: int, *devices: Any) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, which Isaac uses, and restore the trainer's afterwards.

    Gradients and inference mode are off within, since a task updates its earlier tensors in place. So is TF32.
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


def uses_randomness(work: Callable[[], object], device: Any) -> bool:
    """Run `work`, and return whether it drew from a global generator."""
    import torch

    def next_numbers() -> list[float]:
        return [random.random(), np.random.random(), *(torch.rand(1, device=each).item() for each in ("cpu", device))]

    with seeded(0, device):
        untouched = next_numbers()
    with seeded(0, device):
        work()
        return next_numbers() != untouched


def check_sizes(
    spec: EnvSpec, cameras: Mapping[str, tuple[int, int]], state: Mapping[str, int], rate_hz: float | None
) -> None:
    """Refuse a task whose sizes or rate differ from `spec`. All differences are listed, since Isaac starts slowly."""
    problems = [
        f"the {role} camera is {height} by {width} pixels, so set sim.image_size=[{height},{width}]"
        for role, (height, width) in cameras.items()
        if (height, width) != spec.cameras[role]
    ]
    problems += [
        f"sim.state.{name} has {size} numbers and not {spec.state[name]}, so end it with [START:STOP]"
        for name, size in state.items()
        if size != spec.state[name]
    ]
    if rate_hz is not None and not math.isclose(rate_hz, spec.action.rate_hz, rel_tol=5e-3):
        problems.append(f"it takes {rate_hz:.4g} actions a second, so set sim.action.rate_hz={rate_hz:.4g}")
    if problems:
        raise InputError(f"The settings do not describe {spec.tasks[0].name}: {'; '.join(problems)}.")


def _refuse_world_frame(positions: np.ndarray, origins: np.ndarray) -> None:
    """Refuse `positions` `[N, 3]` that differ by the slots' origins, although every slot has the same start."""
    if np.ptp(positions - origins, axis=0).max() < np.ptp(positions, axis=0).max() / 2:
        raise InputError(
            "sim.state.eef_pos is in the world's frame, where every slot has another origin. Name a position "
            "from the slot's origin, or one of the scene, such as scene/ee_frame/target_pos_w[0:3]."
        )
