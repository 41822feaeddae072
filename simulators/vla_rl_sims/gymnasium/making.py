"""From `sim.suite` to a running environment."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from vla_rl.contracts import InputError
from vla_rl_sims.gymnasium.copies import Copies, Single, Vector
from vla_rl_sims.gymnasium.observations import RENDER
from vla_rl_sims.user_code import import_named

if TYPE_CHECKING:
    from vla_rl_sims.gymnasium.config import GymnasiumConfig


def make_copies(config: GymnasiumConfig, size: int) -> Copies:
    """`size` copies of a vector environment, or one of a single one."""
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
        return Vector(env)
    if isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv) and not config.vector:
        return Single(env)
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
