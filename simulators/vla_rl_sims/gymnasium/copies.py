"""Single and vector environments behind one batched interface, with every automatic reset hidden."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from vla_rl.contracts import Array, InputError, to_numpy
from vla_rl_sims.mapping import as_flags, leaves, not_a_flag


@dataclass(frozen=True)
class Outcome:
    """Of one step of N copies."""

    rewards: np.ndarray | None  # [N]; None: the environment did not return one number for each copy
    terminated: np.ndarray  # [N]
    truncated: np.ndarray  # [N]
    info: dict[str, np.ndarray]  # by path: the number that each copy reported there, else 0, [N]
    others: dict[str, object]  # by path: what a copy reported that is no single number

    def flags(self, path: str) -> np.ndarray:
        """`[N]`, and false where nothing was reported."""
        if path in self.others:
            raise not_a_flag(path, self.others[path])
        return as_flags(self.info.get(path, np.zeros(len(self.terminated), bool)), path)


class Copies(ABC):
    size: int
    action_space: Any  # of one copy
    observation: dict[str, Array]  # by path, [N, ...]; a copy that has just ended shows its end
    renders_endings = True

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> None:
        """Reset the copy of each key with that seed."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Outcome: ...

    @abstractmethod
    def render(self) -> list[Any]: ...

    def close(self) -> None:
        self.env.close()


class Single(Copies):
    size = 1

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.action_space = env.action_space

    def reset(self, seeds: Mapping[int, int]) -> None:
        self.observation = _batch_of_one(self.env.reset(seed=seeds[0])[0])

    def step(self, actions: np.ndarray) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(actions[0])
        self.observation = _batch_of_one(observation)
        others: dict[str, object] = {}
        numbers = _numbers(info, 1, others)
        return Outcome(_one_each(reward, 1), np.array([bool(terminated)]), np.array([bool(truncated)]), numbers, others)

    def render(self) -> list[Any]:
        return [self.env.render()]


class Vector(Copies):
    """Next-step resets need no care: they fall on copies whose episode is over, which `reset` then starts anew."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.size, self.action_space = env.num_envs, env.single_action_space
        # The attribute first: copies of one class may share one metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        self.mode = str(getattr(mode, "value", mode))
        self.renders_endings = self.mode != "SameStep"
        self._ended = np.zeros(self.size, bool)
        self.observation = leaves(env.reset(seed=0)[0])  # a masked reset needs something to keep

    def reset(self, seeds: Mapping[int, int]) -> None:
        mask = np.isin(np.arange(self.size), list(seeds))
        listed = [seeds.get(copy) for copy in range(self.size)]
        self.observation = leaves(self.env.reset(seed=listed, options={"reset_mask": mask})[0])
        self._ended = self._ended & ~mask

    def step(self, actions: np.ndarray) -> Outcome:
        if self.mode == "Disabled" and self._ended.any():  # idle copies step too, and may not step past their end
            self.reset(dict.fromkeys(np.flatnonzero(self._ended).tolist(), 0))
        observation, reward, terminated, truncated, info = self.env.step(actions)
        terminated, truncated = to_numpy(terminated).astype(bool), to_numpy(truncated).astype(bool)
        self.observation, self._ended = leaves(observation), terminated | truncated
        latest = {key: value for key, value in info.items() if key not in ("final_obs", "final_info")}
        others: dict[str, object] = {}
        numbers = _numbers(latest, self.size, others)
        if self._ended.any() and (self.mode == "SameStep" or "final_obs" in info):
            if "final_obs" not in info or "final_info" not in info:
                raise InputError(
                    "The vector environment resets in the same step, but gives no info['final_obs'] and "
                    "info['final_info']. Add them, or use another autoreset mode."
                )
            self._show_endings(info["final_obs"])
            final = _numbers(info["final_info"], self.size, others)
            numbers = {
                path: np.where(self._ended, final.get(path, 0), numbers.get(path, 0)) for path in {**numbers, **final}
            }
        return Outcome(_one_each(reward, self.size), terminated, truncated, numbers, others)

    def render(self) -> list[Any]:
        frames = self.env.render()
        return [None] if frames is None else list(frames)

    def _show_endings(self, final: Any) -> None:
        """`final` holds an observation for each copy, or is batched like any other."""
        rows = np.flatnonzero(self._ended).tolist()
        listed = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
        endings = {row: _batch_of_one(final[row]) for row in rows} if listed else {}
        for path, array in self.observation.items():
            shown = array.copy() if isinstance(array, np.ndarray) else array.clone()
            for row in rows:
                shown[row] = endings[row][path][0] if listed else leaves(final)[path][row]
            self.observation[path] = shown


def _batch_of_one(observation: Any) -> dict[str, Array]:
    def lifted(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: lifted(each) for name, each in part.items()}
        if isinstance(part, tuple):
            return tuple(lifted(each) for each in part)
        return part[None] if hasattr(part, "detach") else np.asarray(part)[None]

    return leaves(lifted(observation))


def _numbers(info: Any, size: int, others: dict[str, object], prefix: str = "") -> dict[str, np.ndarray]:
    """The entries of `info` that hold one truth value or number for each copy. The rest go into `others`."""
    numbers = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping):
            numbers.update(_numbers(value, size, others, f"{path}/"))
        elif not str(key).startswith("_") and value is not None:
            values = _one_each(value, size)
            if values is None:
                others[path] = value
            else:
                numbers[path] = np.where(np.asarray(info.get(f"_{key}", True), bool), values, 0)
    return numbers


def _one_each(value: Any, size: int) -> np.ndarray | None:
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        # Vector environments keep NumPy's booleans as objects, with None for absent.
        each = [_one_each(0 if entry is None else entry, 1) for entry in value] if len(value) == size else [None]
        found = [entry for entry in each if entry is not None]
        return np.concatenate(found) if len(found) == size else None
    if not (isinstance(value, (int, float)) or hasattr(value, "shape")) or int(np.prod(np.shape(value))) != size:
        return None
    values = (to_numpy(value) if hasattr(value, "detach") else np.asarray(value)).reshape(size)
    return values if values.dtype.kind in "biuf" else None


def forgets_resets(env: Any) -> bool:
    """Whether `env` resets a copy again, unseeded, on the step after we have reset it."""
    inner = env.unwrapped
    unshared = isinstance(inner, gym.vector.AsyncVectorEnv) and not inner.shared_memory
    return unshared and getattr(getattr(inner, "autoreset_mode", None), "value", None) == "NextStep"
