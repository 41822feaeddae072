"""A running Isaac Gym task, in the style of IsaacGymEnvs' `VecTask`."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, derive_seed
from vla_rl_sims.imports import import_named
from vla_rl_sims.isaac.batch import IsaacTask, seeded

_NEEDED = ("num_envs", "num_actions", "device", "reset_buf", "progress_buf", "step", "reset", "reset_idx")


class GymTask(IsaacTask):
    """A `VecTask` resets a finished slot in the same step or the next. Here `step` disables that."""

    def __init__(self, factory: str, kwargs: Mapping[str, Any], size: int) -> None:
        build = _import_factory(factory)
        _check_call(f"sim.factory={factory} must take num_envs and sim.kwargs", build, (), {**kwargs, "num_envs": size})
        with seeded(0):
            self.env = env = build(**{**kwargs, "num_envs": size})
        if lacking := [name for name in _NEEDED if not hasattr(env, name)]:
            raise InputError(
                f"sim.factory={factory} must return a VecTask, but its result has no {', '.join(lacking)}."
            )
        _check_call("The task's reset_idx must take the slots alone", env.reset_idx, (None,), {})
        if env.num_envs != size:
            raise InputError(f"sim.factory={factory} built {env.num_envs} slots for num_envs={size}. Pass it on.")
        self.size, self.action_size = size, env.num_actions
        self.rate_hz = 1 / (env.dt * getattr(env, "control_freq_inv", 1)) if hasattr(env, "dt") else None
        self._devices = env.device, getattr(env, "rl_device", env.device)
        self._results: dict[str, Any] = {}

    def reset(self, seeds: Mapping[int, int]) -> None:
        import torch

        env = self.env
        # One call for all: of several writes to the state between two steps, Isaac Gym keeps only the last.
        with seeded(derive_seed(*seeds.values()), *self._devices):
            slots = torch.tensor(list(seeds), dtype=torch.long, device=env.device)
            env.reset_idx(slots)
            env.reset_buf[slots] = 0
            env.progress_buf[slots] = 0
            if hasattr(env, "compute_observations"):
                env.compute_observations()
            self._results = {**env.reset(), "extras": getattr(env, "extras", {})}  # `reset` only reads the buffers

    def step(self, actions: np.ndarray, seed: int) -> None:
        import torch

        env, reset_idx = self.env, self.env.reset_idx
        env.reset_idx = lambda *slots, **named: None
        try:
            with seeded(seed, *self._devices):
                observation, self.rewards, done, extras = env.step(torch.as_tensor(actions, device=self._devices[1]))
                done = done != 0
                late = done & (extras.get("time_outs", 0) != 0)
                env.reset_buf[:] = 0
        finally:
            env.reset_idx = reset_idx
        self._results = {**observation, "extras": extras, "terminated": done & ~late, "truncated": late}

    def results(self) -> dict[str, Any]:
        return self._results


def _check_call(rule: str, function: Callable[..., Any], arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError as error:
        raise InputError(f"{rule}: {error}.") from error


def _import_factory(factory: str) -> Callable[..., Any]:
    module, _, name = factory.partition(":")
    if not module or not name:
        raise InputError(f"sim.factory is '{factory}', but it must be MODULE:FUNCTION, such as isaacgymenvs:make.")
    if importlib.util.find_spec("isaacgym") is not None:
        import_named("isaacgym", factory, "sim.factory")  # it refuses to load after torch
    found = getattr(import_named(module, factory, "sim.factory"), name, None)
    if not callable(found):
        raise InputError(f"sim.factory={factory}: {module} has no function called {name}.")
    return found
