"""Makes Gymnasium environments, and gives single and vector ones one batched interface with no automatic resets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from vla_rl.contracts import Array, InputError, to_numpy
from vla_rl_sims.imports import import_named
from vla_rl_sims.mapping import as_flags, leaves, not_a_flag

if TYPE_CHECKING:
    from vla_rl_sims.gymnasium.config import GymnasiumConfig

RENDER = "render"
"""The observation path that stands for the picture that `render()` returns."""


def make_envs(config: GymnasiumConfig, size: int) -> BatchedEnv:
    """Build the environment that `sim.suite` names: `size` copies with `sim.vector`, and otherwise one."""
    arguments = deepcopy(config.kwargs)
    if any(str(source).split(":")[0] == RENDER for source in (config.cameras or {}).values()):
        arguments.setdefault("render_mode", "rgb_array")
    if config.vector:
        arguments["num_envs"] = size
    try:
        env = _make(config, arguments)
    except (gym.error.Error, TypeError, ValueError) as error:
        raise InputError(
            f"sim.suite={config.suite} could not be made with {arguments or 'no arguments'}: {error} "
            "Check sim.suite, sim.kwargs and sim.vector."
        ) from error
    if isinstance(env, gym.vector.VectorEnv) and config.vector and env.num_envs == size:
        return VectorAdapter(env)
    if isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv) and not config.vector:
        return SingleAdapter(env)
    if isinstance(env, (gym.Env, gym.vector.VectorEnv)):
        env.close()
    if isinstance(env, gym.vector.VectorEnv) and config.vector:
        raise InputError(
            f"sim.suite={config.suite} always gives {env.num_envs} environments, whatever num_envs it is called with "
            f"({size}, as a trial). Such copies are often different tasks, as in MetaWorld's MT10, and any slot must "
            "be able to play any episode. Name one of its tasks, and set sim.vector=false."
        )
    wanted = f"a VectorEnv of num_envs={size}" if config.vector else "a gymnasium.Env"
    raise InputError(
        f"sim.suite={config.suite} gave {env!r}, but sim.vector={str(config.vector).lower()} needs {wanted}. "
        "A factory of vector environments takes num_envs, with sim.vector=true."
    )


def _make(config: GymnasiumConfig, arguments: dict[str, Any]) -> Any:
    module_name, _, name = config.suite.rpartition(":")
    module = import_named(module_name, config.suite) if module_name else None
    if name not in gym.registry and callable(getattr(module, name, None)):
        return getattr(module, name)(**arguments)
    versions = [each for each in gym.registry.values() if name in (each.id, each.id.rpartition("-v")[0])]
    if module is not None and not versions:
        raise InputError(f"The module {module_name} neither registers nor defines {name}. Correct sim.suite.")
    entry = max(versions, key=lambda each: each.version or 0, default=None)  # as Gymnasium chooses
    if config.max_steps is not None and entry is not None and entry.max_episode_steps:
        arguments = {**arguments, "max_episode_steps": config.max_steps}  # or the registered limit would come first
    return gym.make_vec(name, **arguments) if config.vector else gym.make(name, **arguments)


@dataclass(frozen=True)
class StepResult:
    """What N environments returned for one step."""

    rewards: np.ndarray | None  # [N]; None: the environment did not return one number for each environment
    terminated: np.ndarray  # [N]
    truncated: np.ndarray  # [N]
    info: dict[str, np.ndarray]  # by path: the number that each environment reported there, else 0, [N]
    non_numeric: dict[str, object]  # by path: the entries of `info` that are not one number for each environment

    def flags(self, path: str) -> np.ndarray:
        """Return the booleans `[N]` at `path` in `info`, which are false where an environment reported nothing."""
        if path in self.non_numeric:
            raise not_a_flag(path, self.non_numeric[path])
        return as_flags(self.info.get(path, np.zeros(len(self.terminated), bool)), path)


class BatchedEnv(ABC):
    """A Gymnasium environment `env`, seen as `size` environments that start episodes only when asked."""

    size: int
    action_space: Any  # of one environment
    observation: dict[str, Array]  # by path, [N, ...]; an environment that has just ended shows its final observation
    renders_endings = True  # whether `render` can show an episode's final state

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> None:
        """Reset the environments whose indices are the keys of `seeds`, each with its seed."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> StepResult: ...

    @abstractmethod
    def render(self) -> list[Any]: ...

    def close(self) -> None:
        self.env.close()


class SingleAdapter(BatchedEnv):
    size = 1

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.action_space = env.action_space

    def reset(self, seeds: Mapping[int, int]) -> None:
        self.observation = _batch_of_one(self.env.reset(seed=seeds[0])[0])

    def step(self, actions: np.ndarray) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(actions[0])
        self.observation = _batch_of_one(observation)
        non_numeric: dict[str, object] = {}
        numbers = _info_numbers(info, 1, non_numeric)
        return StepResult(
            _number_per_env(reward, 1), np.array([bool(terminated)]), np.array([bool(truncated)]), numbers, non_numeric
        )

    def render(self) -> list[Any]:
        return [self.env.render()]


class VectorAdapter(BatchedEnv):
    """A `gym.vector.VectorEnv` in any autoreset mode.

    Next-step resets need no handling: they happen only after an episode is over, and `reset` then starts anew.
    """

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

    def step(self, actions: np.ndarray) -> StepResult:
        if self.mode == "Disabled" and self._ended.any():  # idle ones step too, and must not pass their end
            self.reset(dict.fromkeys(np.flatnonzero(self._ended).tolist(), 0))
        observation, reward, terminated, truncated, info = self.env.step(actions)
        terminated, truncated = to_numpy(terminated).astype(bool), to_numpy(truncated).astype(bool)
        self.observation, self._ended = leaves(observation), terminated | truncated
        latest = {key: value for key, value in info.items() if key not in ("final_obs", "final_info")}
        non_numeric: dict[str, object] = {}
        numbers = _info_numbers(latest, self.size, non_numeric)
        if self._ended.any() and (self.mode == "SameStep" or "final_obs" in info):
            if "final_obs" not in info or "final_info" not in info:
                raise InputError(
                    "The vector environment resets in the same step, but gives no info['final_obs'] and "
                    "info['final_info']. Add them, or use another autoreset mode."
                )
            self._use_final_observations(info["final_obs"])
            final = _info_numbers(info["final_info"], self.size, non_numeric)
            numbers = {
                path: np.where(self._ended, final.get(path, 0), numbers.get(path, 0)) for path in {**numbers, **final}
            }
        return StepResult(_number_per_env(reward, self.size), terminated, truncated, numbers, non_numeric)

    def render(self) -> list[Any]:
        frames = self.env.render()
        return [None] if frames is None else list(frames)

    def _use_final_observations(self, final: Any) -> None:
        """Put `final_obs` into `observation`. It is a list with an entry for each environment, or is batched."""
        rows = np.flatnonzero(self._ended).tolist()
        listed = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
        endings = {row: _batch_of_one(final[row]) for row in rows} if listed else {}
        for path, array in self.observation.items():
            shown = array.copy() if isinstance(array, np.ndarray) else array.clone()
            for row in rows:
                shown[row] = endings[row][path][0] if listed else leaves(final)[path][row]
            self.observation[path] = shown


def resets_twice(env: Any) -> bool:
    """Return whether `env` resets an environment again, without a seed, on the step after our own reset."""
    inner = env.unwrapped
    unshared = isinstance(inner, gym.vector.AsyncVectorEnv) and not inner.shared_memory
    return unshared and getattr(getattr(inner, "autoreset_mode", None), "value", None) == "NextStep"


def _batch_of_one(observation: Any) -> dict[str, Array]:
    def batched(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: batched(each) for name, each in part.items()}
        if isinstance(part, tuple):
            return tuple(batched(each) for each in part)
        return part[None] if hasattr(part, "detach") else np.asarray(part)[None]

    return leaves(batched(observation))


def _info_numbers(info: Any, size: int, non_numeric: dict[str, object], prefix: str = "") -> dict[str, np.ndarray]:
    """Return the entries of `info` that hold one number for each environment. The rest go into `non_numeric`."""
    numbers = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping):
            numbers.update(_info_numbers(value, size, non_numeric, f"{path}/"))
        elif not str(key).startswith("_") and value is not None:
            values = _number_per_env(value, size)
            if values is None:
                non_numeric[path] = value
            else:
                numbers[path] = np.where(np.asarray(info.get(f"_{key}", True), bool), values, 0)
    return numbers


def _number_per_env(value: Any, size: int) -> np.ndarray | None:
    """Return `value` as an array `[size]`, or None if it does not hold that many numbers."""
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        # Vector environments keep NumPy's booleans as objects, with None for absent.
        each = [_number_per_env(0 if entry is None else entry, 1) for entry in value] if len(value) == size else [None]
        found = [entry for entry in each if entry is not None]
        return np.concatenate(found) if len(found) == size else None
    if not (isinstance(value, (int, float)) or hasattr(value, "shape")) or int(np.prod(np.shape(value))) != size:
        return None
    values = (to_numpy(value) if hasattr(value, "detach") else np.asarray(value)).reshape(size)
    return values if values.dtype.kind in "biuf" else None
